"""Sampling GPUs through a fake NVML library."""


def test_nvml_is_sampled_despite_a_lost_gpu_and_an_unresponsive_gpu(workspace, fake_nvml):
    outcome = workspace.run_script("import time\ntime.sleep(8)\n1 / 0")
    cuda = outcome.read_member("cuda.json")
    working, lost, hanging = cuda["nvml"]["devices"]
    assert (cuda["nvml"]["driver"], cuda["nvml"]["cuda_driver"], len(cuda["history"]) > 3) == ("580.0", "12.8", True)
    assert (lost["state"], hanging["state"]) == ("lost", "not answering")
    expected = {"utilisation": 97, "bandwidth": 40, "power": 350, "throttled": ["power cap"], "ecc_uncorrected": 2}
    assert {name: working[name] for name in expected} == expected
    assert (working["fan"], working["temperature"], working["tensor_activity"]) == (None, None, None)
    assert (working["nvlink"]["active"], working["mig"][0]["memory"]) == (1, 80 << 30)
    assert [process["memory"] for process in working["processes"]] == [50 << 30, None]
