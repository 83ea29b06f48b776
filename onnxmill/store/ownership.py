"""Which objects in a store onnxmill wrote. People and other tools keep files there too."""

import re

from onnxmill import artifact
from onnxmill.config.names import VERSION_LENGTH, is_name, is_version
from onnxmill.store.disk import PARTIAL_SUFFIX
from onnxmill.store.manifest import CODE, REPORTS

# No other tool writes these.
TELLTALES = frozenset({artifact.SPEC, artifact.WEIGHTS, artifact.ENGINE_GRAPH})
_ARTIFACT_FILES = TELLTALES | {
    artifact.GENAI_CONFIG,
    artifact.GENAI_GRAPH,
    artifact.LOGITS_GRAPH,
    artifact.OPTIMUM_GRAPH,
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_HASH = rf"[0-9a-f]{{{VERSION_LENGTH}}}"
_REPORT_FILE = rf"{_HASH}/(parity\.json|report\.html|README\.md)"
_REPORT_OR_CODE = re.compile(
    rf"{REPORTS}/{_REPORT_FILE}|{CODE}/{_HASH}/(patches\.diff|remote_code\.json)"
)
_REFUSAL = re.compile(rf"refusals/[^/]+/{_REPORT_FILE}")


def is_published_name(key: str) -> bool:
    """Whether a publisher writes this key of a version's folder. For what no manifest lists."""
    return key in _ARTIFACT_FILES or _REPORT_OR_CODE.fullmatch(key) is not None


def is_refusal_file(key: str) -> bool:
    return _REFUSAL.fullmatch(key) is not None


def is_our_upload(key: str) -> bool:
    """`key` is that of an unfinished upload under `models/`."""
    if key.endswith(PARTIAL_SUFFIX):
        return True
    match key.split("/", 3):
        case [_, name, version, file]:
            return is_name(name) and is_version(version) and is_published_name(file)
    return False
