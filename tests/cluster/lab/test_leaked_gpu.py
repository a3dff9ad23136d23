from click.testing import CliRunner

from sidestep.lab.commands.leaked_gpu import command


def test_the_scenario_leaks_a_gpu_and_brings_it_back():
    result = CliRunner().invoke(command, catch_exceptions=False)
    assert result.exit_code == 0
    leaked, _, back = result.output.partition("=enforce")
    assert "claim monday: holds gpu-node/gpu-0, reserved for nobody" in leaked
    assert "tuesday is Pending" in leaked and "claim monday: Idle" in leaked
    assert "claim tuesday: holds gpu-node/gpu-0, reserved for pods/tuesday" in back
