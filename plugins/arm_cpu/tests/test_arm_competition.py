"""The templates under the `cpu` key compete with ARM's own."""

from better_templates import check_that_a_better_general_template_wins


def test_a_better_cpu_template_reaches_arm(monkeypatch, rng):
    check_that_a_better_general_template_wins("arm_cpu:cortex-a53", "cpu", "emulated", monkeypatch, rng)
