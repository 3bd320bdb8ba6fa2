"""Compiles every Triton kernel for real GPUs. Run it without ``TRITON_INTERPRET``.

The launches of sample steps are compiled instead of run, so these are the variants that users get.
They are compiled as ``TRITON_DEBUG`` would have them, which must add no assertion.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from lightning_efficient.compression.kernels import (
    Code,
    triton_codec,
    triton_commit,
    triton_kernels,
    triton_select,
)
from lightning_efficient.compression.kernels.sample import Case, random_group
from lightning_efficient.compression.kernels.triton_launch import OPTIONS
from lightning_efficient.compression.wire.codec import Entries

CPU = torch.device("cpu")
CASES = {
    Case(CPU, torch.float32, True, "exponent", 2, False): [2048],
    Case(CPU, torch.bfloat16, True, "sign", 3, True): [4001],
    Case(CPU, torch.float16, False, "bfloat16", 2, False): [2001],
    Case(CPU, torch.float64, False, "sign", 3, False, torch.int64): [4096],
}


def type_of(parameter, value):
    return parameter.annotation_type or mangle_type(value)


def main(capability):
    compiled = {}

    def compile_launch(function, programs, num_warps=4, **arguments):
        fixed = {name: v for name, v in arguments.items() if name.isupper() or v is None}
        signature = {
            each.name: "constexpr" if each.name in fixed else type_of(each, arguments[each.name])
            for each in function.params
        }
        aligned = {
            (each.num,): [["tt.divisibility", 16]]
            for each in function.params
            if signature[each.name].startswith("*") and not each.do_not_specialize_on_alignment
        }
        source = triton.compiler.ASTSource(function, signature, fixed, aligned)
        options = OPTIONS | {"num_warps": num_warps, "debug": True}
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert kernel.asm["cubin"]
        assert "fma.rn" not in kernel.asm["ptx"], "a fused multiply and add rounds differently"
        assert "__assertfail" not in kernel.asm["ptx"], "the wrap-around of bits is intended"
        assert "ld.global.v" in kernel.asm["ptx"] or not arguments.get("ALIGNED"), "narrow loads"
        compiled[function.__name__] = kernel

    triton_select.launch = triton_commit.launch = triton_codec.launch = compile_launch
    for case, lengths in CASES.items():
        group, criterion = random_group(case, lengths, seed=0)
        layout, encoding = group.layout, criterion.wire_encoding(group)
        selection = triton_kernels.select(group, criterion, 8)
        words = triton_kernels.encode(selection, layout, encoding).words
        entries = Entries(*map(torch.zeros_like, selection.entries))
        blocks = torch.zeros(1, 7, dtype=torch.int64)
        triton_kernels.decode(words, blocks, entries, layout.shard_length, Code(encoding, 1.0))
        triton_kernels.commit(group, criterion, entries, entries)
        if layout.shards > 1:
            triton_kernels.select(group, criterion._replace(as_owner=True), 8)
            triton_kernels.commit_sums(group, criterion, entries)
    kernels = {
        name
        for module in (triton_select, triton_commit, triton_codec)
        for name, value in vars(module).items()
        if isinstance(value, JITFunction) and value.fn.__annotations__["return"] is None
    }
    assert kernels - {"_put"} == compiled.keys()
    print("COMPILED", *sorted(compiled))


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        main(int(capability))
