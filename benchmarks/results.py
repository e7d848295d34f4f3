"""What a run of the CPU benchmark found, and its JSON file."""

import dataclasses
import json
from pathlib import Path

from cases import SATURATED


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One product of jaxq's beside one baseline, from the same race."""

    case: str
    depth: int
    columns: int
    rows: int
    activations: str
    against: str
    peer: str  # The contestant that stood for `against`.
    seconds: float
    peer_seconds: float
    target: float | None
    bandwidth: float  # Bytes a second.
    weight_bytes: int
    error: float
    compile_seconds: float
    temporary_bytes: int

    @property
    def shape(self) -> str:
        return f"{self.depth}x{self.columns}"

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def bandwidth_share(self) -> float:
        return self.weight_bytes / self.seconds / self.bandwidth

    @property
    def margin(self) -> float:
        """The speed over the least that would hold the target: 1 or more if it holds."""
        if self.target is None:
            return float("inf")
        return max(self.ratio / self.target, self.bandwidth_share / SATURATED)


@dataclasses.dataclass
class Results:
    machine: str
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return cls(**fields | {"comparisons": [Comparison(**c) for c in fields["comparisons"]]})
