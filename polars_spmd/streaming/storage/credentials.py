"""Turns the options and credentials that Polars was given into those of obstore."""

import configparser
import functools
import json
import os
import pickle
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from polars_spmd.common import polars_compat
from polars_spmd.common.secrets import redacted

# Polars serialises the names of Rust's variants. Most are obstore's names in camel case.
_RENAMED = {
    "Aws.BucketKeyEnabled": "sse_bucket_key_enabled",
    "Aws.Checksum": "checksum_algorithm",
    "Aws.CustomerEncryptionKey": "sse_customer_key_base64",
    "Aws.ImdsV1Fallback": "imdsv1_fallback",
    "Aws.KmsKeyId": "sse_kms_key_id",
    "Aws.NoSystemCertificates": "disable_system_certificates",
    "Aws.Token": "session_token",
    "Azure.AccessKey": "account_key",
    "Azure.AuthorityId": "tenant_id",
    "Azure.NoSystemCertificates": "disable_system_certificates",
    "Gcp.NoSystemCertificates": "disable_system_certificates",
}
_CREDENTIALS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "token",
    "account_key": "access_key",
    "bearer_token": "token",
}
_REGIONS = ("region", "default_region")
_ENDPOINTS = {"endpoint", "s3_endpoint"}
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
# Seconds for which a throttled or dropped request is repeated, unless the user says otherwise.
_RETRY_SECONDS = 20.0
_RETRIES = 8


@dataclass(frozen=True, repr=False, eq=False)
class CloudOptions:
    """The `cloud_options` of a scan or sink, in a form that can be pickled."""

    config: dict[str, str] = field(default_factory=dict)
    client: dict[str, str] = field(default_factory=dict)
    retry: dict[str, Any] = field(default_factory=dict)
    # Polars' builder of a credential provider.
    builder: Any = None
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_polars(cls, serialised: Mapping[str, Any] | None) -> "CloudOptions":
        if not serialised:
            return cls()
        options = cls(retry=serialised["retry_config"], builder=_builder_of(serialised))
        for service, pairs in (serialised["config"] or {}).items():
            if service == "Http":
                options.headers.update(pairs["headers"])
            for key, value in pairs if isinstance(pairs, list) else ():
                ((group, name),) = key.items() if isinstance(key, dict) else [("", key)]
                settings = options.client if group == "Client" else options.config
                settings[_setting_name(service, name)] = value
        return options

    @property
    def endpoint(self) -> str:
        """The server or account that they name, if any."""
        return redacted(self.config.get("endpoint", self.config.get("account_name", "")))

    def for_obstore(self, root: str) -> dict[str, Any]:
        """The arguments of `obstore.store.from_url` for the bucket at `root`."""
        config = dict(self.config)
        provider = self.builder and self.builder.build_credential_provider()
        updates, is_usable = polars_compat.provider_settings(provider)
        config |= {name.removesuffix("_url"): value for name, value in updates.items()}
        if not is_usable:
            provider = None
        if root.startswith("s3://"):
            config = _aws_defaults(root.removeprefix("s3://"), config, provider) | config
        return {
            "config": config,
            "client_options": {"allow_http": "true"} | self.client,
            "retry_config": self._retry_config(),
            "credential_provider": provider and _adapted(provider),
        }

    def _retry_config(self) -> dict[str, Any]:
        def duration(name: str, default: float) -> timedelta:
            given = self.retry.get(f"retry_{name}")
            return timedelta(seconds=given["secs"] + given["nanos"] / 1e9 if given else default)

        retries = self.retry.get("max_retries")
        return {
            "max_retries": _RETRIES if retries is None else retries,
            "retry_timeout": duration("timeout", _RETRY_SECONDS),
            "backoff": {
                "init_backoff": duration("init_backoff", 0.1),
                "max_backoff": duration("max_backoff", 5),
                "base": self.retry.get("retry_base_multiplier") or 2,
            },
        }


@functools.cache
def _setting_name(service: str, name: str) -> str:
    return _RENAMED.get(f"{service}.{name}", re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower())


def _builder_of(serialised: Mapping[str, Any]) -> Any:
    if not (provider := serialised["credential_provider"]):
        return None
    if "AutoInit" in provider:
        init = polars_compat.AutoInit.from_config_json(json.dumps(provider["AutoInit"]))
        return polars_compat.CredentialProviderBuilder(init)
    # A flag and Python's version stand before the pickle, which this process has just made.
    return pickle.loads(bytes(provider["Builder"])[3:])


def _adapted(provider: Callable[[], Any]) -> Callable[[], dict[str, Any]]:
    def credentials() -> dict[str, Any]:
        values, expiry = provider()
        known = {_CREDENTIALS[name]: each for name, each in values.items() if name in _CREDENTIALS}
        expires_at = None if expiry is None else datetime.fromtimestamp(expiry, UTC)
        return {"token": None, **known, "expires_at": expires_at}

    return credentials


def _aws_defaults(bucket: str, config: Mapping[str, str], provider: Any) -> dict[str, str]:
    """What Polars finds by itself and obstore does not: the default profile, and the region."""
    files = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error):
        files.read([os.path.expanduser(f"~/.aws/{name}") for name in ("config", "credentials")])
    profile = dict(files["default"]) if "default" in files else {}
    defaults = {}
    if not (provider or "access_key_id" in config or "AWS_ACCESS_KEY_ID" in os.environ):
        names = ("access_key_id", "secret_access_key", "session_token")
        defaults = {name: profile[f"aws_{name}"] for name in names if f"aws_{name}" in profile}
    has_region = any(name in config or f"AWS_{name.upper()}" in os.environ for name in _REGIONS)
    has_endpoint = config.keys() & _ENDPOINTS or any(map(os.getenv, _ENDPOINT_VARIABLES))
    if not has_region and "region" in profile:
        defaults["region"] = profile["region"]
    elif not has_region and not has_endpoint:
        with suppress(OSError):
            defaults["region"] = _region_of(bucket)
    return defaults


@functools.cache
def _region_of(bucket: str) -> str:
    import pyarrow.fs

    return str(pyarrow.fs.resolve_s3_region(bucket))
