"""An S3 server on loopback, whose requests a test can watch, refuse or drop."""

import logging
import socket
import threading
import uuid
from http import HTTPStatus

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.objects import ObjectStore

SECRET = "dummy-secret-key"


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        # Gets the method and path before each request. May return a status, or "drop".
        self.intercept = None
        self.lock = threading.RLock()
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _serve(self, environ, start_response):
        path = environ["PATH_INFO"] + (environ["QUERY_STRING"] and f"?{environ['QUERY_STRING']}")
        fault = self.intercept and self.intercept(environ["REQUEST_METHOD"], path)
        if not fault:
            with self.lock:
                return list(self._moto(environ, start_response))
        if fault == "drop":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        start_response(f"{fault} {HTTPStatus(fault).phrase}", [("Content-Length", "0")])
        return []

    def new_bucket(self):
        return Bucket(self)

    def stop(self):
        self._server.shutdown()


class Bucket:
    def __init__(self, server):
        self._server, self._name = server, uuid.uuid4().hex
        self._keys = server.backend.create_bucket(self._name, "us-east-1").keys
        self.url = f"s3://{self._name}"
        storage_options = {
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": SECRET,
            "aws_region": "us-east-1",
            "aws_endpoint_url": server.endpoint,
        }
        self.access = {"storage_options": storage_options, "credential_provider": None}
        self.environment = {name.upper(): value for name, value in storage_options.items()}

    def store(self):
        config = {k.removeprefix("aws_"): v for k, v in self.access["storage_options"].items()}
        return ObjectStore.of(self.url, CloudOptions(config))[0]

    def contents(self, prefix=""):
        with self._server.lock:
            names = sorted(name for name in self._keys if name.startswith(prefix))
            return {name.removeprefix(prefix): self._keys[name].value for name in names}

    def unfinished_uploads(self):
        return len(self._server.backend.get_bucket(self._name).multiparts)

    def restore(self, contents):
        with self._server.lock:
            for name in list(self._keys):
                self._server.backend.delete_object(self._name, name)
            for name, value in contents.items():
                self._server.backend.put_object(self._name, name, value)
