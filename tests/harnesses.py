"""Running one of the decoder's operations alone, on each back end that has kernels of its own."""

import numpy as np
from interpreter import Interpreter
from stand_ins import runnable

from moeedge.backends import Segment
from moeedge.backends.cpu import recorder as cpu
from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.kernels.attention import scratch_floats
from moeedge.backends.cpu.threads import Threads
from moeedge.backends.cpu.weights import Weights
from moeedge.backends.cuda import recorder as cuda
from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.build import add_kernels
from moeedge.backends.cuda.driver import DriverLauncher
from moeedge.backends.cuda.plan import Plan
from moeedge.backends.cuda.tape import Tape
from moeedge.backends.cuda.workspace import CHUNK, Workspace
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.state import SequenceState, whole_pages
from moeedge.device import detect
from moeedge.device.memory import HostMemory
from moeedge.store.layout import file_layers
from moeedge.store.output import Output

CONTEXT = 512


def stored(manifest, read, folder):
    output = Output(folder)
    for layer in file_layers(manifest.spec):
        output.pack_weights(manifest, layer, read)
    return output.so_far(manifest)


class CpuHarness:
    tolerance = 0.02  # Of its INT8 inputs.

    def __init__(self, isa):
        self.name, self._isa = str(isa), isa

    def run(self, manifest, read, folder, operation, inputs, head=False):
        """The operation's rows, and the experts chosen."""
        isa, count = runnable(self._isa), len(inputs[0])
        ops = cpu.Recorder(
            manifest.spec, Weights(stored(manifest, read, folder), LayerFiles(manifest), 1), isa, CONTEXT, 2
        )
        rows = [ops.rows(str(number), array.shape[1]) for number, array in enumerate(inputs)]
        result = operation(ops, *rows)
        for buffer, array in zip(rows, inputs, strict=True):
            buffer[:count] = array
        state = SequenceState(HostMemory(), ops.states, whole_pages)
        state.prepare(0, count)
        ops.inputs.set([Segment(state, 0, [0] * count, count)])
        ops.inputs.head_rows[1] = count
        Threads(load_kernels(isa), 2, scratch_floats(isa, CONTEXT)).link(ops.take_calls())()
        return result[:count], [layer.chosen[:count, : layer.top_k] for layer in ops.routed.values()]


class CudaHarness:
    """The last two rows go through the kernels for decoding, and the rest through those for prompts."""

    tolerance = 0.002

    def __init__(self, on_gpu, sms=()):
        self.name = ("gpu" if on_gpu else "interpreter") + "".join(f"-sm{sm}" for sm in sms)
        self._on_gpu, self._sms = on_gpu, sms

    def run(self, manifest, read, folder, operation, inputs, head=False):
        space, programs, count = Workspace(manifest), {"prefill": [], "head": []}, len(inputs[0])
        for name in ["decode"] if head else ["prefill", "decode"]:
            tape = Tape(space, decoding=name == "decode", sms=self._sms)
            # Attention's three inputs share a stride.
            stride = max(array.shape[1] for array in inputs) if len(inputs) == 3 else 0
            rows = [
                tape.rows(str(number), stride or x.shape[1])._replace(width=x.shape[1])
                for number, x in enumerate(inputs)
            ]
            result, programs[name] = operation(cuda.Recorder(tape), *rows), tape.take_launches()
        plan = Plan(CHUNK, 0, space.buffers, space.kernels, programs, list(space.routes.items()))
        backend = CudaBackend(
            manifest.spec,
            plan,
            stored(manifest, read, folder).read_into,
            self.launcher(manifest, plan, folder),
            CONTEXT,
        )
        memory, state = backend.memory, backend.new_state()

        def run(first, stop):
            for each, array in zip(rows, inputs, strict=True):
                padded = np.pad(array[first:stop], [(0, 0), (0, each.stride - each.width)])
                memory.upload(backend.buffers[each.place.buffer], padded)
            [output] = backend.forward(
                [Segment(state, first, [0] * (stop - first), stop - first)], routes=True
            )
            values = memory.download(backend.buffers[result.place.buffer].shaped(stop - first, result.stride))
            return [values[:, : result.width], *output.routes]

        decoded_from = 0 if head else max(0, count - 2)
        parts = [run(0, decoded_from)] if decoded_from else []
        parts += [run(row, row + 1) for row in range(decoded_from, count)]
        values, *routes = map(np.concatenate, zip(*parts, strict=True))
        return values, routes

    def launcher(self, manifest, plan, folder):
        if not self._on_gpu:
            return Interpreter(plan)
        output = Output(folder)
        add_kernels(plan, (detect.require_gpu("cuda", "leave out -m gpu").sm,), output)
        return DriverLauncher(output.so_far(manifest), eager=False)
