"""Environments that start a server on benchmarks/simulation/simulated_mac."""

from pathlib import Path

SIMULATION_DIRECTORY = Path(__file__).parents[2] / "benchmarks" / "simulation"
OUT_OF_MEMORY = "simulated_mac: out of memory"


def create_mac_environment(**variables):
    """`variables` are the simulation's, in lower case and without their prefix."""
    settings = {f"SIMULATED_MAC_{name.upper()}": str(value) for name, value in variables.items()}
    return {"PYTHONPATH": str(SIMULATION_DIRECTORY / "simulated_mac"), **settings}


def create_122b_environment(pass_log, **variables):
    """For the `heavy` shape: the 122B's memory use, and no arithmetic."""
    pass_log.touch()
    paced = {"PACED_MODEL_LOG": str(pass_log), "PACED_MODEL_TOKENS_PER_SECOND": "inf"}
    return create_mac_environment(cache_scale=384, score_scale=4, **variables) | paced
