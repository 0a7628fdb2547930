"""Making a simulated site. It runs the same release as a real one, under a policy that allows any study."""

import secrets
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from fedmerit.data.dialect import Dialect
from fedmerit.data.table import Table, read_table
from fedmerit.engines.faults import Fault
from fedmerit.holdings.site_data import Build, Reader, SiteData
from fedmerit.site.policy import SimulationPolicy
from fedmerit.site.release import Release


@dataclass(frozen=True)
class SourceReader:
    """Reads a path, data frame or dataset."""

    source: Any
    site: str | None

    def __call__(self, dialect: Dialect, label: str | None) -> Table:
        return read_table(self.source, dialect, self.site, [label] if label else [])


@dataclass(frozen=True)
class Simulation:
    """What all its sites share. See `SiteData` for the fields."""

    build: Build
    faults: Mapping[str, tuple[Fault, ...]] = field(default_factory=dict)
    frugal: bool = False
    guarded: bool = True
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    def site(self, name: str, read: Reader, workers: Executor) -> Release:
        given = name, read, workers, self.build, self.secret
        if faults := self.faults.get(name):
            from fedmerit.engines.planted import PlantedData, PlantedRelease

            data = PlantedData(*given, frugal=self.frugal, guarded=self.guarded, faults=faults)
            return PlantedRelease(data, _POLICY)
        return Release(SiteData(*given, frugal=self.frugal, guarded=self.guarded), _POLICY)


_POLICY = SimulationPolicy()
