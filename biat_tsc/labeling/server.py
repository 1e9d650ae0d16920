"""The backend of the labeling page: a session, served on loopback to clients with its token."""

import io
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import flask
import numpy as np
from flask import request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import make_server

from biat_tsc.annotations import audit
from biat_tsc.annotations.annotation import MIN_AUDIT_SIZE, TargetAnnotations
from biat_tsc.config.fields import Config, apply_overrides
from biat_tsc.data.classes import find_closest_name, find_new_classes, get_label_name, parse_label
from biat_tsc.data.dataset import OUT_OF_DISTRIBUTION, UNLABELED
from biat_tsc.data.decoding import convert_for_display
from biat_tsc.data.decoding.formats import UnreadableImageError, load_raster
from biat_tsc.data.readers.directories import read_image
from biat_tsc.data.readers.lists import clean_label
from biat_tsc.labeling import active_learner
from biat_tsc.labeling.active_learner import DEFAULT_AUDIT_SIZE, ROUND_SIZE, ActiveLearner
from biat_tsc.runs.directory import RunDirectory
from biat_tsc.runs.predictions import ACCEPT
from biat_tsc.utils.errors import UserError
from biat_tsc.utils.paths import is_remote

LOOPBACK = "127.0.0.1"
MAX_IMAGE_SIZE = 1280  # In pixels, along the longer edge.
CHOICE_COUNT = 9  # One for each number key.
QUEUE_SIZE = 3 * ROUND_SIZE
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {"Content-Security-Policy": POLICY, "Referrer-Policy": "same-origin"}
HEADERS |= {"X-Content-Type-Options": "nosniff", "Cross-Origin-Resource-Policy": "same-origin"}

log = logging.getLogger(__name__)


class AnnotationConflictError(UserError):
    """The image has another annotation, which this client has not seen."""


class Session:
    """The query queue and the statistics of a labeling session. It is not thread-safe.

    Every annotation is written to disk at once, so losing this state loses none.
    """

    def __init__(self, learner: ActiveLearner):
        self.learner = learner
        self.skipped: set[int] = set()
        self.estimates: list[float] = []  # The estimated accuracy after each model update.
        self._update_model(learner.load_annotations())
        learner.check_unchanged(self._queue)  # The others are checked when they are displayed.

    def get_state(self, is_audit: bool, index: int | None = None) -> dict[str, Any]:
        """Returns the JSON of page.js: the next query, or that for `index`, and the statistics."""
        annotations = self.learner.load_annotations()
        is_stale = (self.model.annotations.is_training_label & ~annotations.is_training_label).any()
        if is_stale or self._count_new(annotations) >= ROUND_SIZE:
            self._update_model(annotations)
        indices = [index] if index is not None else self._select_next(annotations, is_audit)
        predictions = self.model.predictions
        precision, labels = self.learner.precision, predictions.labels
        result = audit.estimate_accuracy(labels, annotations)
        if len(annotations.audit_indices):
            confidences, own = predictions.confidence, self.model.threshold
            threshold = audit.select_threshold(labels, confidences, annotations, precision, own)
            predictions = predictions.apply_threshold(threshold)
        statuses = predictions.apply_annotations(annotations.labels).status
        return {
            "question": self._describe_query(indices[0]) if indices else None,
            "then": indices[1:2],
            "classes": annotations.classes.names,
            "none": get_label_name(OUT_OF_DISTRIBUTION, annotations.classes.names),
            "answers": int(annotations.is_annotated.sum()),
            "images": len(labels),
            "due": ROUND_SIZE - self._count_new(annotations),
            "estimates": self.estimates,
            "accepted": int(np.sum(statuses == ACCEPT)),
            "precision": precision,
            "audit": result and result.to_json(),
            "audited": int(annotations.is_annotated[annotations.held_out_indices].sum()),
            "audit_sizes": [MIN_AUDIT_SIZE, DEFAULT_AUDIT_SIZE],
        }

    def annotate_image(self, index: int, name: str, overwrite: bool) -> tuple[str, str]:
        """Stores the label `name`. Returns its canonical spelling, and the replaced label or "".

        Raises:
            AnnotationConflictError: If the image has another label and `overwrite` is false.
            UserError: If the image has changed, or if `name` is invalid.
        """
        self.learner.check_unchanged([index])
        annotations, name = self.learner.load_annotations(), clean_label(name)
        classes, previous = annotations.classes, annotations.labels[index]
        label = parse_label(name, classes)
        if label == UNLABELED and not find_new_classes([name], classes):
            raise UserError(f"{name[:80]!r} cannot be the name of a new class.")
        replaced = "" if previous == UNLABELED else get_label_name(previous, classes.names)
        if replaced and previous != label and not overwrite:
            raise AnnotationConflictError(
                f"It was annotated {replaced!r} elsewhere. Choose the label again to overwrite it."
            )
        name = name if label == UNLABELED else get_label_name(label, classes.names)
        self.learner.store.add_annotations([self.learner.target.create_annotation(index, name)])
        return name, replaced

    def undo_action(self, index: int, name: str, replaced: str) -> None:
        """Reverts a skip, or the annotation `name` unless that has been changed since."""
        self.skipped.discard(index)
        annotations = self.learner.load_annotations()
        if not name or annotations.labels[index] != parse_label(name, annotations.classes):
            return
        if replaced:
            self.annotate_image(index, replaced, overwrite=True)
        else:
            self.learner.store.remove_annotation(self.learner.target.create_annotation(index, name))

    def _update_model(self, annotations: TargetAnnotations) -> None:
        self.model = self.learner.correct_model(annotations)
        self._queue = self.learner.select_queries(self.model, annotations, QUEUE_SIZE, self.skipped)
        predictions = self.model.predictions.apply_annotations(annotations.labels)
        self.estimates.append(round(predictions.estimated_accuracy, 1))

    def _count_new(self, annotations: TargetAnnotations) -> int:
        """Counts the distinct images that were annotated since the last model update."""
        is_new = annotations.is_annotated & ~self.model.annotations.is_annotated
        return len(np.unique(annotations.digests[is_new]))

    def _select_next(self, annotations: TargetAnnotations, is_audit: bool) -> list[int]:
        if is_audit:
            return self.learner.select_audit_queries(annotations, 2, self.skipped)
        excluded = {*self.skipped, *annotations.audit_sample}
        queue = [i for i in self._queue if i not in excluded and not annotations.is_annotated[i]]
        self._queue = queue or self.learner.select_queries(
            self.model, annotations, QUEUE_SIZE, self.skipped
        )
        return self._queue

    def _describe_query(self, index: int) -> dict[str, Any]:
        ranking = np.argsort(-self.model.posterior[index, :-1], kind="stable")
        names = [self.model.annotations.classes.names[i] for i in ranking[:CHOICE_COUNT]]
        return {"row": index, "path": self.learner.snapshot.names[index], "likeliest": names}


def serve_page(directory: RunDirectory, port: int) -> Config | None:
    """Serves the page until Ctrl-C or its finish button.

    Args:
        directory: A finished run of a labeler, on a local disk.
        port: The loopback port, or 0 for any free one.

    Returns:
        The config that updates the run, with paths relative to the run's base directory, or None
        if the annotations are unchanged.
    """
    if port >= 1 << 16:
        raise UserError(f"There is no port {port}.")
    if is_remote(directory.path):
        raise UserError("`label` writes to the run's directory, which must be on this machine.")
    learner, token = ActiveLearner(directory), secrets.token_urlsafe(24)
    active_learner.check_images(directory, learner.target.paths)
    learner.verifier.warn_if_unverifiable()
    session = Session(learner)
    app = create_app(session, token, lambda: threading.Thread(target=server.shutdown).start())
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # It would log each URL, with the token.
    with socket.create_server((LOOPBACK, port)) as listener:
        server = make_server(LOOPBACK, port, app, threaded=True, fd=listener.fileno())
        print(f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={token}", flush=True)
        log.info("Open that URL. Annotations go to %s. Ctrl-C updates the run.", learner.store.file)
        server.serve_forever()

    learner = ActiveLearner(directory)  # `adapt` may have changed the run's config meanwhile.
    config = learner.metadata.config
    if learner.load_labels() == learner.metadata.annotations:
        return None
    if Path(learner.snapshot.names[0]).is_absolute() or config.data.root:
        return config
    # A relative target keeps the paths in predictions.csv relative.
    target = os.path.relpath(config.data.target, learner.base_directory)
    return apply_overrides(config, {"data.target": target})


def create_app(session: Session, token: str, on_finish: Callable[[], None]) -> flask.Flask:
    """Returns the app. It refuses requests without `token`, and those from other origins."""
    app = flask.Flask(__name__, static_folder=None)
    learner, lock = session.learner, threading.Lock()
    app.config.update(TRUSTED_HOSTS=[LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=1 << 14)

    def validate_index(index: int) -> int:
        is_valid = 0 <= index < len(learner.target.paths)
        return index if is_valid else flask.abort(404, "No such image.")

    @app.before_request
    def authorize_request() -> None:
        is_same_origin = request.origin in (None, f"http://{request.host}")
        received = request.args.get("token", "").encode(errors="replace")
        if not (is_same_origin and secrets.compare_digest(received, token.encode())):
            flask.abort(403, "Use the whole URL that `biat-tsc label` printed.")

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Any:
        return {"error": error.description}, error.code

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def handle_user_error(error: Exception) -> Any:
        return {"error": str(error)}, 409 if isinstance(error, AnnotationConflictError) else 400

    @app.get("/")
    def get_page() -> str:
        return _read_asset("page.html").replace("TOKEN", token)

    @app.get("/page.<any(js, css):suffix>")
    def get_asset(suffix: str) -> flask.Response:
        mimetype = {"js": "text/javascript", "css": "text/css"}[suffix]
        return flask.Response(_read_asset(f"page.{suffix}"), mimetype=mimetype)

    @app.get("/image/<int:index>")
    def get_image(index: int) -> flask.Response:
        path, scale = learner.target.paths[validate_index(index)], learner.metadata.scales["target"]
        try:
            image = convert_for_display(load_raster(read_image(path), MAX_IMAGE_SIZE // 2), scale)
            learner.check_unchanged([index])
        except UnreadableImageError as error:
            flask.abort(404, f"{path} cannot be read: {error}.")
        image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        headers = {"Cache-Control": "private, max-age=600"}  # The page prefetches the next image.
        return flask.Response(file.getvalue(), 200, headers, "image/jpeg")

    @app.post("/<any(next, answer, skip, undo):action>")
    def handle_action(action: str) -> Any:
        is_audit, label = _get_field("audit", bool), _get_field("label", str)
        index = -1 if action == "next" else validate_index(_get_field("row", int, -1))
        replaced = _get_field("replaced", str)
        with lock:
            if action == "answer":
                overwrite = _get_field("replacing", bool)
                label, replaced = session.annotate_image(index, label, overwrite)
            elif action == "skip":
                session.skipped.add(index)
            elif action == "undo":
                session.undo_action(index, label, replaced)
            state = session.get_state(is_audit, index if action == "undo" else None)
        return state | {"label": label, "replaced": replaced}

    @app.post("/nearest")
    def get_nearest_class() -> Any:
        names = session.model.annotations.classes.names
        return {"name": find_closest_name(_get_field("label", str), names)}

    @app.post("/finish")
    def finish_session() -> Any:
        on_finish()
        return {}

    return app


def _get_field(name: str, field_type: type, default: Any = None) -> Any:
    body = request.get_json()
    value = body.get(name, default or field_type()) if isinstance(body, dict) else None
    return value if type(value) is field_type else flask.abort(400, f"`{name}` has the wrong type.")


def _read_asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
