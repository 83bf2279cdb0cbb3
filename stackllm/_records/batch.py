"""What a layer can know about a request that goes through a vendor's batch API."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable


class BatchEntry(ABC):
    """One request of a `bulk(batch=True)` job, as its checkpoint has it. This is `request.batch`.

    A job that is run again passes the request through the layers again, with the same entry. A
    layer that charges for it keys the charge on `id`, so that the second replaces the first.
    """

    id: str
    """Unique to this request, and the same in every run until its row has an outcome."""
    reserved_at: float | None
    """The time last given to `record_reservation`, in any run."""

    @property
    @abstractmethod
    def submitted(self) -> bool:
        """The vendor has, or may have, the request. It is too late to refuse it."""

    @property
    @abstractmethod
    def ended(self) -> bool:
        """Its result has arrived. Until then, a submitted request goes on even if the call ends."""

    @abstractmethod
    def record_reservation(self, now: float) -> None:
        """Put the entry in the checkpoint. Call this before writing `id` anywhere else."""

    @abstractmethod
    def when_finished(self, callback: Callable[[], Awaitable[object]]) -> None:
        """Have `callback` awaited once no later run can use `id`. A kill may prevent that."""

    @abstractmethod
    def seconds_idle(self) -> float:
        """How long the job has had no request in a batch or waiting for one. 0 while it has."""

    def payer(self, tenant: str | None) -> str | None:
        """The tenant to charge, given the digest of the one that the request names.

        Each budget asks once, outermost first. The answers are stored with the reservation, so a
        request whose row has left the job is still charged to the tenant that it was made for.
        """
        return tenant
