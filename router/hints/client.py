"""Opens Redis from a URL: one server, Sentinel or Cluster, with or without TLS."""

import asyncio
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from router.config.base import ConfigError
from router.config.settings import Settings

TIMEOUT_S = 1.5
FAILURES = (RedisError, RedisClusterException, OSError)


class _Cancellable:
    """redis-py writes under `asyncio.wait_for`. Before Python 3.12, that drops a cancellation which
    comes as the write ends, and the task would run on."""

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            return await super().execute_command(*arguments, **options)  # type: ignore[misc]
        finally:
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError


class _Server(_Cancellable, Redis):  # type: ignore[misc]  # its own bases disagree
    pass


class _Cluster(_Cancellable, RedisCluster):  # type: ignore[misc]
    pass


class Address:
    """`scheme://[user][:password]@host[:port][,host...][/service][/db]`"""

    def __init__(self, settings: Settings) -> None:
        assert settings.redis
        scheme, _, rest = settings.redis.get_secret_value().strip().partition("://")
        credentials, _, rest = rest.rpartition("@")
        rest, _, query = rest.partition("?")
        hosts, *path = rest.rstrip("/").split("/")
        user, _, password = credentials.partition(":")
        self._kind = scheme.partition("+")[2]
        default_port = 26379 if self._kind == "sentinel" else 6379
        try:
            parts = [urlsplit(f"//{host}") for host in hosts.split(",")]
            self._hosts = [(p.hostname or "localhost", p.port or default_port) for p in parts]
            self._service = path.pop(0) if self._kind == "sentinel" else ""
            self._db = int(path[0]) if path else 0
        except (ValueError, IndexError):
            raise ConfigError(
                "redis: write it as redis://host:6379/0, redis+cluster://host:6379,host:6379 or "
                "redis+sentinel://host:26379,host:26379/service"
            ) from None
        given = settings.redis_password
        self._user = unquote(user) or None
        self._password = (given.get_secret_value() if given else unquote(password)) or None
        self._sentinel_password = dict(parse_qsl(query)).get("sentinel_password")
        self._options: dict[str, Any] = {
            "socket_timeout": TIMEOUT_S,
            "socket_connect_timeout": TIMEOUT_S,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),  # our own loops retry, with a new client
        }
        if scheme.startswith("rediss"):
            tls = settings.redis_tls
            files = {"ca_certs": tls.ca_file, "certfile": tls.cert_file, "keyfile": tls.key_file}
            self._options |= {"ssl": True, **{f"ssl_{k}": str(v) for k, v in files.items() if v}}

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" for host, port in self._hosts)

    async def connect(self) -> Redis:
        login: dict[str, Any] = {"username": self._user, "password": self._password}
        options = self._options | login
        if self._kind == "cluster":
            nodes = [ClusterNode(host, port) for host, port in self._hosts]
            # It has the same methods for the commands that we use.
            return cast(
                Redis, _Cluster(startup_nodes=nodes, require_full_coverage=False, **options)
            )
        host, port = await self._ask_sentinels() if self._kind == "sentinel" else self._hosts[0]
        return _Server(host=host, port=port, db=self._db, **options)

    async def _ask_sentinels(self) -> tuple[str, int]:
        """A demoted master refuses writes, which brings us back here."""
        login = {"password": self._sentinel_password}
        sentinel = Sentinel(self._hosts, sentinel_kwargs=self._options | login)
        try:
            host, port = await sentinel.discover_master(self._service)
        finally:
            for client in sentinel.sentinels:
                await client.aclose()
        return host, port
