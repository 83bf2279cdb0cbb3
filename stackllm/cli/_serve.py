"""`serve`, which runs a gateway on uvicorn, and `spend`, which reads its budgets."""

from __future__ import annotations

import asyncio
import gc
import importlib.util
import json
import math
import os
import signal
import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from .._client.client import Client
from .._client.sync import SyncClient
from .._records.errors import BudgetExceededError
from ._options import BaseUrl, Model, client_for, option
from ._policy import exporting_telemetry, load
from ._terminal import CommandError, console, dollars, one_line, tell

if TYPE_CHECKING:
    from ..gateway import Gateway
    from ..gateway._http import Application, Receive, Scope, Send
    from ..middleware import Budget

_ARGUMENTS_VARIABLE = "STACKLLM_SERVE"
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they close it first."""
_POLICY_HELP = "A Gateway or a Client, such as policy:gateway for `gateway` in policy.py."


def serve(
    policy: Annotated[str | None, typer.Argument(metavar="MODULE:NAME", help=_POLICY_HELP)] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    host: Annotated[str, option("--host", "Default: 127.0.0.1.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[
        int, option("--port", "Default: 8400. 0 takes a free one.", "N", min=0, max=65535)
    ] = 8400,
    workers: Annotated[int, option("--workers", "Processes. Default: 1.", "N", min=1)] = 1,
) -> int:
    """Serve a gateway to programs that use the vendors' SDKs.

    With --model in place of a module, that model answers whatever name is asked for. After Ctrl-C
    or SIGTERM, running calls finish. It exports telemetry if the OTLP variables are set.
    """
    from ..gateway._http import is_loopback

    if policy and (base_url or model not in (None, os.environ.get("STACKLLM_MODEL"))):
        raise typer.BadParameter("give a module or --model, not both", param_hint="MODULE:NAME")
    if not (policy or model):
        raise typer.BadParameter("name a gateway, or give --model", param_hint="MODULE:NAME")
    if importlib.util.find_spec("uvicorn") is None:
        raise CommandError("serve needs uvicorn: pip install 'stackllm[serve]'")
    gateway = _gateway(policy, model, base_url)
    if gateway.tenants is None and not is_loopback(host):
        raise CommandError(
            f"anyone who can reach {host} could spend on your account; "
            "give the Gateway keys=, or serve on 127.0.0.1"
        )
    if workers > 1:
        _require_shared_stores(gateway)
    with _listening(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        tell(f"serving at http://{address}:{listener.getsockname()[1]}", "green")
        if workers == 1:
            return _run(_application(gateway), listener)
        os.environ[_ARGUMENTS_VARIABLE] = json.dumps([policy, model, base_url])
        return _run(f"{__name__}:{_worker.__name__}", listener, workers=workers, factory=True)


def _worker() -> Application:
    """The application of a worker process, which loads the policy for itself."""
    return _application(_gateway(*json.loads(os.environ[_ARGUMENTS_VARIABLE])))


def _gateway(policy: str | None, model: str | None = None, base_url: str | None = None) -> Gateway:
    from ..gateway import Gateway  # late, since it would slow the start of every command

    if policy is None:
        return Gateway(client_for(model, base_url, None))
    found = load(policy, "MODULE:NAME")
    if isinstance(found, Client | SyncClient):
        return Gateway(found)
    if not isinstance(found, Gateway):
        raise CommandError(f"{policy} is a {type(found).__name__}, not a Gateway or a Client")
    return found


def _application(gateway: Gateway) -> Application:
    telemetry = ExitStack()
    telemetry.enter_context(exporting_telemetry())
    served = gateway if gateway.tenants is not None else gateway._local_only

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await served(scope, receive, send)
        gc.freeze()  # what start-up has loaded would make each full collection a long pause
        # Young collections mostly walk calls in flight, so run fewer. Older ones keep their pace.
        gc.set_threshold(3000, 1, 10)
        with telemetry:
            return await gateway(scope, receive, send)

    return application


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise CommandError(f"can't listen on {host}, port {port}: {why}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _run(application: Application | str, listener: socket.socket, **options: Any) -> int:
    import uvicorn
    from uvicorn.supervisors import Multiprocess

    config = uvicorn.Config(
        application,
        interface="asgi3",
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,  # a Gemini caller's key may be in the URL
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        **options,
    )
    # uvicorn raises the signal again once it has shut down, which isn't a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    if config.workers > 1:
        Multiprocess(config, sockets=[listener]).run()
        return 0
    server = uvicorn.Server(config)
    server.run([listener])
    return 0 if server.started else 1


def _require_shared_stores(gateway: Gateway) -> None:
    fix = "store='redis://...' or store='sqlite:///FILE'"
    if any(budget.in_memory for budget in _budgets(gateway)):
        raise CommandError(f"each worker would have a whole budget; give the Budget {fix}")
    if getattr(gateway.store, "in_memory", False):
        raise CommandError(f"a worker would lack the others' turns; give the Gateway {fix}")


def _budgets(gateway: Gateway) -> dict[Budget, list[str]]:
    """Each budget, and the names of the models that it serves."""
    from ..middleware import Budget

    budgets: dict[Budget, list[str]] = {}
    for name, client in gateway.models.items():
        for layer in client.layers:
            if isinstance(layer, Budget):
                budgets.setdefault(layer, []).append(name)
    return budgets


def spend(
    policy: Annotated[str, typer.Argument(metavar="MODULE:NAME", help=_POLICY_HELP)],
    tenants: Annotated[
        list[str] | None,
        typer.Argument(metavar="TENANT", help="Default: all that the keys and the caps name."),
    ] = None,
) -> None:
    """Show each tenant's spending and cap in this period, from the budgets' shared store."""
    gateway = _gateway(policy)
    budgets = _budgets(gateway)
    if not budgets:
        raise CommandError(f"{policy} has no Budget layer, so nothing counts its spending")
    if any(budget.in_memory for budget in budgets):
        raise CommandError(
            "a Budget in memory can be read only by the process that serves; give it store="
        )
    table = Table("models", "tenant", "spent", "cap", box=None, pad_edge=False)
    for row in asyncio.run(_spending(gateway, budgets, tenants or [])):
        table.add_row(*map(one_line, row))
    for column in table.columns:
        column.overflow = "fold"
    console().print(table)


async def _spending(
    gateway: Gateway, budgets: dict[Budget, list[str]], named: list[str]
) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    async with gateway:
        for budget, models in budgets.items():
            known = {str(key): key for key in (*(gateway.tenants or ()), *budget.keys)}
            keys = [known.get(name, name) for name in named] or list(known.values())
            if budget.key and not keys:
                raise CommandError("the store knows tenants only by digest; name them as TENANT")
            for key in keys if budget.key else [None]:
                try:
                    cap = _amounts(await budget.cap(key))
                except BudgetExceededError:
                    cap = "none, so it is refused"
                tenant = "(all)" if key is None else str(key)
                rows.append((", ".join(models), tenant, _amounts(await budget.spent(key)), cap))
    return rows


def _amounts(amounts: dict[str, float]) -> str:
    shown = [
        dollars(amount) if unit == "usd" else f"{amount:,.0f} tokens"
        for unit, amount in amounts.items()
        if amount != math.inf
    ]
    return ", ".join(shown) or "unlimited"
