"""Builds model.onnx with FINN: finn-plus 1.6, or AMD's release 0.10.

    python build.py --estimate            the estimates alone, as does any run without Vivado on the PATH
    finn run build.py                     a bitfile and its driver, with finn-plus
    ./run-docker.sh build_custom FOLDER   the same with AMD's FINN

Each time, FINN compares its graph with expected_output.npy. The results go to output/, and the reports to
output/report/. Change the settings in `main` as you like.
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any

BOARD = "ZCU104"  # or an FPGA part, for a stitched IP block in the place of a bitfile
TARGET_FPS = 1000
CLOCK_NS = 10.0

HERE = Path(__file__).resolve().parent
OUTPUT = HERE / "output"
CUSTOM_STEPS: dict[str, Any] = {}


def is_finn_plus() -> bool:
    return importlib.util.find_spec("finn.interface") is not None


def set_up(uses_vivado: bool) -> None:
    os.environ.setdefault("FINN_BUILD_DIR", str(OUTPUT / "work"))
    os.environ.setdefault("NUM_DEFAULT_WORKERS", str(os.cpu_count()))
    os.makedirs(os.environ["FINN_BUILD_DIR"], exist_ok=True)
    shutil.rmtree(OUTPUT / "verification_output", ignore_errors=True)
    if is_finn_plus() and uses_vivado and "FINN_RTLLIB" not in os.environ:
        sys.exit("For Vivado, finn-plus must set itself up first. Use `finn run build.py`, or pass --estimate.")
    if is_finn_plus() and not uses_vivado:
        # finn-plus looks for Vivado as it is imported, and for a report. The estimates never run it.
        os.environ.update(FINN_SETTINGS=str(OUTPUT / "settings.yaml"), XILINX_VIVADO=str(OUTPUT / "2024.2"))
        import finn.xsi

        finn.xsi.SimEngine = object


def step_verify_layers(model: Any, cfg: Any) -> Any:
    """FINN verifies nothing between streamlining and Vivado. AMD's release cannot run all of its layers in Python."""
    from finn.builder.build_dataflow_steps import verify_step

    if is_finn_plus():
        verify_step(model, cfg, "layers_python", need_parent=False)
    return model


def main() -> None:
    if importlib.util.find_spec("finn") is None:
        sys.exit("This Python has no FINN. Run the script where finn-plus or AMD's FINN is installed.")
    uses_vivado = shutil.which("vivado") is not None and "--estimate" not in sys.argv
    set_up(uses_vivado)
    import onnx
    from finn.builder import build_dataflow_config as config
    from finn.builder.build_dataflow import build_dataflow_cfg
    from finn.util.basic import alveo_part_map, part_map, pynq_part_map

    kind, stage = config.DataflowOutputType, config.VerificationStepType
    shells = dict.fromkeys(pynq_part_map, config.ShellFlowType.VIVADO_ZYNQ)
    shells |= dict.fromkeys(alveo_part_map, config.ShellFlowType.VITIS_ALVEO)
    if BOARD not in part_map and not BOARD.startswith("xc"):
        sys.exit(f"This FINN has no board {BOARD}. It has {', '.join(part_map)}.")
    steps, outputs = config.estimate_only_dataflow_steps, [kind.ESTIMATE_REPORTS]
    if uses_vivado:
        steps, outputs = config.default_build_dataflow_steps, [*outputs, kind.STITCHED_IP]
        outputs += [kind.BITFILE, kind.PYNQ_DRIVER, kind.DEPLOYMENT_PACKAGE] if BOARD in shells else []
    custom = {"step_create_dataflow_partition": [step_verify_layers, "step_create_dataflow_partition"], **CUSTOM_STEPS}
    settings = config.DataflowBuildConfig(
        output_dir=str(OUTPUT),
        board=BOARD if BOARD in shells else None,
        fpga_part=part_map.get(BOARD, BOARD),
        shell_flow_type=shells.get(BOARD),
        target_fps=TARGET_FPS,
        synth_clk_period_ns=CLOCK_NS,
        standalone_thresholds=False,  # True builds layers of 4 bits and more in RTL, on DSP slices
        steps=[each for step in steps for each in custom.get(step, [step])],
        generate_outputs=outputs,
        verify_steps=[stage.TIDY_UP_PYTHON, stage.STREAMLINED_PYTHON],
        verify_input_npy=str(HERE / "input.npy"),
        verify_expected_output_npy=str(HERE / "expected_output.npy"),
        enable_build_pdb_debug=False,
    )
    if build_dataflow_cfg(str(HERE / "model.onnx"), settings):
        sys.exit(f"The build failed. See {OUTPUT / 'build_dataflow.log'}.")
    if list(OUTPUT.glob("verification_output/*_FAIL*")):  # FINN itself only logs this
        sys.exit(f"FINN's graph does not give expected_output.npy. See {OUTPUT / 'verification_output'}.")
    parent = onnx.load(str(OUTPUT / "intermediate_models" / "dataflow_parent.onnx"))
    print(
        "The host runs:",
        ", ".join(node.op_type for node in parent.graph.node).replace("StreamingDataflowPartition", "(the FPGA)"),
    )
    print(f"Built and verified, as far as {steps[-1]}. The reports are in {OUTPUT / 'report'}.")


if __name__ == "__main__":
    main()
