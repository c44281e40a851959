"""Runs and checks PTX text without a GPU. See docs/reference/simulator.md."""

from ptxgen.sim.findings import Finding
from ptxgen.sim.profile import Profile
from ptxgen.sim.simulator import Simulator

__all__ = ["Finding", "Profile", "Simulator"]
