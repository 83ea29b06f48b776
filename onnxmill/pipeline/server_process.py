"""The child process that `server` starts: Prefect's server on an inherited socket."""

import gc
import shutil
import socket
import sys
from pathlib import Path

from onnxmill.system.children import exit_with_parent


def _create_tables(database: Path) -> None:
    """A database that will never be upgraded can skip Prefect's migrations, which are slow."""
    import sqlalchemy
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable

    engine = sqlalchemy.create_engine(f"sqlite:///{database}")
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in provide_database_interface().Base.metadata.tables.values():
            connection.execute(CreateTable(table))
            # Prefect declares some indexes twice, which `create_all` cannot take.
            for index in sorted(table.indexes, key=lambda index: not index.unique):
                connection.execute(CreateIndex(index, if_not_exists=True))
    engine.dispose()


def serve(listener: socket.socket, home: Path, *, temporary: bool) -> None:
    def discard_if_temporary() -> None:
        if temporary:
            shutil.rmtree(home, ignore_errors=True)

    exit_with_parent(discard_if_temporary)

    # Start-up makes millions of objects that all stay alive: collecting among them is wasted.
    gc.disable()
    if temporary:
        import pydantic

        # One flow run uses few of the server's hundreds of models, so build each on first use.
        pydantic.BaseModel.model_config["defer_build"] = True
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    database = home / "prefect.db"
    if not get_current_settings().server.database.migrate_on_start and not database.exists():
        _create_tables(database)
    app = create_app(ephemeral=temporary)
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run(sockets=[listener])


if __name__ == "__main__":
    descriptor, folder, lifetime = sys.argv[1:]
    serve(socket.socket(fileno=int(descriptor)), Path(folder), temporary=lifetime == "temporary")
