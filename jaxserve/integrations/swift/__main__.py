from pathlib import Path

print(Path(__file__).parent / "plugin" / "jaxserve_rollouts.py")
