"""Draws an evaluation as one HTML file."""

from onnxmill.evaluation import wording
from onnxmill.evaluation.confusion import Matrix
from onnxmill.evaluation.excerpts import Excerpts
from onnxmill.evaluation.result import Evaluation
from onnxmill.system.pages import page_environment


def render_page(evaluation: Evaluation, excerpts: Excerpts) -> str:
    template = page_environment("onnxmill.evaluation").get_template("evaluation.html.jinja")
    return template.render(evaluation=evaluation, excerpts=excerpts, wording=wording, Matrix=Matrix)
