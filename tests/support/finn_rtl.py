"""Simulates the RTL that FINN generates for a chain of layers, in Verilator.

Every layer, weight memory and width converter is FINN's. Only the wires between them are ours.
"""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
from finn_flow import beside_finn, build_folder, saved_model

from core_plugin_finn import write_build

_CLOCK = ".ap_clk(clk), .ap_rst_n(running)"
_BENCH = """
module bench(input bit clk);
  bit running = 0, offer = 0, accept = 0;
  int cycle = 0, sent = 0, received = 0, file;
  logic [{width}:0] words[{count}];
  initial begin $readmemh("input.hex", words); file = $fopen("output.hex", "w"); end
{body}
  assign s0_valid = running && offer && sent < {count}, s0_data = words[sent], s{last}_ready = accept;
  always @(posedge clk) begin
    cycle <= cycle + 1;
    running <= cycle > 20;
    accept <= $urandom % 4 != 0;  // both ends stall at random
    if (!s0_valid || s0_ready) offer <= $urandom % 4 != 0;
    if (s0_valid && s0_ready) sent <= sent + 1;
    if (running && s{last}_valid && accept) begin $fdisplay(file, "%h", s{last}_data); received <= received + 1; end
    if (received == {results} || cycle == {patience}) begin $fclose(file); $finish; end
  end
endmodule
"""
_MAIN = """
#include "Vbench.h"
int main() {
  Vbench bench;
  for (bench.clk = 0; !Verilated::gotFinish(); bench.clk ^= 1) bench.eval();
}
"""


def simulate(artifact, integers, folder, target_fps):
    """The hardware's output for each sample, and its layers. `integers` have their channels last."""
    path = write_build(artifact, folder, board="ZCU104", target_fps=target_fps) / "build.py"
    (styles := path.with_name("styles.json")).write_text('{"Defaults": {"preferred_impl_style": ["rtl", ["MVAU"]]}}')
    in_rtl = f"standalone_thresholds=True, specialize_layers_config_file=HERE / '{styles.name}'"
    path.write_text(path.read_text().replace("standalone_thresholds=False", in_rtl))
    build_folder(path.parent, np.load(path.parent / "input.npy")[:1])
    with beside_finn():
        layers = _generate(path.parent)
    first, last, work = layers[0], layers[-1], path.parent / "simulation"
    work.mkdir()
    bits = first.get_input_datatype().bitwidth()
    rows = np.asarray(integers).astype(np.int64).reshape(-1, first.get_folded_input_shape()[-1]) % 2**bits
    words = [sum(int(value) << bits * place for place, value in enumerate(row)) for row in rows]
    (work / "input.hex").write_text("\n".join(f"{word:x}" for word in words))
    sizes = {"width": first.get_instream_width_padded() - 1, "count": len(words), "last": len(layers)}
    results = len(integers) * last.get_number_output_values()
    patience = 4 * (len(integers) + len(layers)) * sum(layer.get_exp_cycles() + 100 for layer in layers)
    (work / "bench.sv").write_text(_BENCH.format(body=_wiring(layers), results=results, patience=patience, **sizes))
    (work / "main.cpp").write_text(_MAIN)
    _run_verilator(layers, work)
    datatype, lanes = last.get_output_datatype(), last.get_folded_output_shape()[-1]
    bits, words = datatype.bitwidth(), [int(line, 16) for line in (work / "output.hex").read_text().split()]
    assert len(words) == results, "the design stalled"
    values = np.array([word >> bits * lane & (1 << bits) - 1 for word in words for lane in range(lanes)])
    values = np.where(values > datatype.max(), values - 2**bits, values)
    return values.reshape(len(integers), -1), [layer.onnx_node.op_type for layer in layers]


def _generate(folder):
    from finn.transformation.fpgadataflow.insert_dwc import InsertDWC
    from finn.transformation.fpgadataflow.prepare_ip import PrepareIP
    from finn.transformation.fpgadataflow.specialize_layers import SpecializeLayers
    from finn.util.basic import part_map
    from qonnx.custom_op.registry import getCustomOp
    from qonnx.transformation.general import GiveUniqueNodeNames

    model, part = saved_model(folder, "generate_estimate_reports"), part_map["ZCU104"]
    for step in (InsertDWC(), SpecializeLayers(part), GiveUniqueNodeNames(), PrepareIP(part, 10)):
        model = model.transform(step)
    assert all(node.op_type.endswith("_rtl") for node in model.graph.node), [node.op_type for node in model.graph.node]
    return [getCustomOp(node) for node in model.graph.node]


def _wiring(layers):
    def stream(name, width):
        return f"  wire {name}_valid, {name}_ready; wire [{width - 1}:0] {name}_data;"

    def ports(port, name, case=str.upper):
        return ", ".join(f".{port}_{case('t' + signal)}({name}_{signal})" for signal in ("valid", "ready", "data"))

    lines = [stream("s0", layers[0].get_instream_width_padded())]
    for index, layer in enumerate(layers):
        name, wires = layer.onnx_node.name, [_CLOCK, ports("in0_V", f"s{index}"), ports("out0_V", f"s{index + 1}")]
        lines.append(stream(f"s{index + 1}", layer.get_outstream_width_padded()))
        if name.startswith("MVAU"):
            lines.append(stream(f"w{index}", layer.get_instream_width_padded(1)))
            lines.append(f"  {name}_memstream_wrapper m{index}({_CLOCK}, {ports('m_axis_0', f'w{index}', str)});")
            wires.append(ports("in1_V", f"w{index}"))
        lines.append(f"  {name} u{index}({', '.join(wires)});")
    return "\n".join(lines)


def _run_verilator(layers, work):
    import finn

    library = Path(next(iter(finn.__path__))) / "finn-rtllib"
    generated = [path for layer in layers for path in Path(layer.get_nodeattr("code_gen_dir_ipgen")).iterdir()]
    for path in generated:
        shutil.copy(path, work)  # the thresholds are read from the working folder
    listed = [Path(path) for layer in layers for path in layer.get_rtl_file_list(abspath=True)]
    listed += [*generated, *library.glob("memstream/hdl/memstream*.sv"), library / "axi/hdl/axilite.sv"]
    sources = {path.name: path for path in listed if path.suffix in (".v", ".sv")}
    sources["add_multi.sv"] = _hoisted(sources["add_multi.sv"], work)
    ordered = sorted(sources.values(), key=lambda path: not path.stem.endswith("_pkg"))
    options = ["--cc", "--exe", "--build", "--no-timing", "-DFINN_SIMULATION", "-Wno-fatal", "-Wno-lint", "-Wno-style"]
    options += ["--output-split", "0", "-MAKEFLAGS", "OPT_FAST=-O0 OPT_GLOBAL=-O0", "--top-module", "bench"]
    for command in (["verilator", *options, *ordered, "bench.sv", "main.cpp"], [work / "obj_dir/Vbench"]):
        run = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
        assert run.returncode == 0, f"{run.stdout[-2000:]}{run.stderr[-4000:]}"


def _hoisted(path, work):
    """A copy with a constant function moved out of its generate block, where SystemVerilog does not allow one."""
    text = path.read_text()
    (function,) = re.findall(r"(?s)typedef [^;]*;\s*function .*?endfunction[^\n]*\n", text)
    start = re.search(r"\n[^\n]*: genTrivial", text).start()
    (work / path.name).write_text(f"{text[:start]}\n{function}{text[start:].replace(function, '')}")
    return work / path.name
