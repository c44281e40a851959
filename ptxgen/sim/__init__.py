"""Runs and checks PTX text without a GPU. See docs/simulator.md."""

from ptxgen.sim.findings import Finding
from ptxgen.sim.profile import Profile
from ptxgen.sim.simulator import Simulator

__all__ = ["Finding", "Profile", "Simulator"]
