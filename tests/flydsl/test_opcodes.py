"""The opcode tables against LLVM: its assembler for numbers, and its compiler for meaning."""

import subprocess
from importlib.resources import files

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.emulated


def assemble(lines, folder):
    from elftools.elf.elffile import ELFFile

    source, output = folder / "a.s", folder / "a.o"
    source.write_text("\n".join(lines) + "\n")
    target = ["-triple", "amdgcn-amd-amdhsa", "-target-cpu", "gfx950", "-filetype", "obj"]
    subprocess.run([files("ziglang") / "zig", "-cc1as", *target, source, "-o", output], check=True)
    with output.open("rb") as file:
        return ELFFile(file).get_section_by_name(".text").data()


def register(file, first, size):
    return f"{file}{first}" if size <= 4 else f"{file}[{first}:{first + size // 4 - 1}]"


def operands(file, signature, wide="UI"):
    fixed = {"m": "vcc", "K": "0x40490fdb"}
    letters = [t for t in signature if t not in "=?DT"]
    return ", ".join(
        fixed.get(t) or register(file, 2 * i, 8 if t in wide else 4) for i, t in enumerate(letters)
    )


def one_of_each():
    from native_flydsl.testing import scalar, transfer, vector_ops

    for table in (scalar.SOP1, scalar.SOP2, scalar.SOPC, scalar.SAVE_EXEC):
        yield from (f"{op.name} {operands('s', op.signature)}" for op in table.values())
    yield from (f"{op.name} s0, 5" for op in scalar.SOPK.values())
    yield from (f"{name} 0" for name, _ in scalar.BRANCHES.values())
    yield from (name if stops else f"{name} 0" for name, stops in scalar.SIGNALS.values())
    for op in vector_ops.OPS.values():
        yield f"{op.name} {operands('v', op.signature, 'UIf' if '_pk_' in op.name else 'UI')}"
    yield from (
        "v_readfirstlane_b32 s0, v0",
        "v_readlane_b32 s0, v0, 1",
        "v_writelane_b32 v0, 1, 1",
    )
    yield from ("v_permlane16_swap_b32 v0, v1", "v_permlane32_swap_b32 v0, v1")
    yield from ("v_pk_mov_b32 v[0:1], v[2:3], v[4:5]", "ds_swizzle_b32 v0, v1")
    yield "ds_bpermute_b32 v0, v1, v2"
    for opcode, name in transfer.SMEM.items():
        yield f"s_load_{name} {register('s', 16, 4 << opcode)}, s[0:1], 0"
    for name, size in transfer.MEMORY.values():
        data = register("v", 4, size)
        yield f"buffer_{name} {data}, v0, s[0:3], 0 offen"
        yield f"global_{name} {f'{data}, v0' if 'load' in name else f'v0, {data}'}, s[0:1]"
    for name, size, paired in transfer.DS.values():
        count = 2 if paired else 1
        written = ", ".join(["v0", *[register("v", 4, size)] * count])
        yield f"{name} {written if 'write' in name else register('v', 4, size * count) + ', v0'}"
    for name, _ in transfer.DS_ATOMICS.values():
        yield from (f"{name.format('')} v0, v1", f"{name.format('_rtn')} v2, v0, v1")


def test_every_opcode_has_llvms_number_and_operands(testing, tmp_path):
    from native_flydsl.testing.decode import decode

    lines = list(one_of_each())
    decoded = [instruction.name for instruction in decode(assemble(lines, tmp_path)).values()]
    assert decoded == [line.split()[0] for line in lines]


@pytest.fixture
def execute(testing, tmp_path):
    """Run assembly on a wave whose v0 is the lane, and return the wave."""
    from native_flydsl.testing.decode import decode
    from native_flydsl.testing.registers import EXEC, Wave

    def run(source):
        wave = Wave(0, 16, None, None, np.random.default_rng(0))
        wave.v["u"][0] = np.arange(64)
        wave.set_pair(EXEC, 2**64 - 1)
        with np.errstate(all="ignore"):
            for instruction in decode(assemble(source.split(";"), tmp_path)).values():
                instruction.run(wave)
        return wave

    return run


@pytest.mark.parametrize(
    ("source", "v1"),
    [
        ("v_mov_b32 v1, v0 row_shr:2", lambda i: i - 2 if i % 16 >= 2 else 99),
        ("v_mov_b32 v1, v0 row_shl:1 bound_ctrl:1", lambda i: i + 1 if i % 16 < 15 else 0),
        ("v_mov_b32 v1, v0 row_ror:3", lambda i: i - 3 if i % 16 >= 3 else i + 13),
        ("v_mov_b32 v1, v0 row_bcast:15 row_mask:0xa", lambda i: [99, 15, 99, 47][i // 16]),
        ("v_mov_b32 v1, v0 row_bcast:31 row_mask:0xc", lambda i: [99, 31][i // 32]),
        ("v_mov_b32 v1, v0 row_mirror bank_mask:1", lambda i: i ^ 15 if i % 16 < 4 else 99),
        ("v_mov_b32 v1, v0 quad_perm:[1,1,3,0]", lambda i: i // 4 * 4 + [1, 1, 3, 0][i % 4]),
        ("s_mov_b64 exec, 1; v_mov_b32 v1, v0 row_mirror", lambda i: 99),
        ("ds_swizzle_b32 v1, v0 offset:swizzle(BROADCAST,8,2)", lambda i: i // 8 * 8 + 2),
        ("v_permlane32_swap_b32 v1, v0", lambda i: 99 if i < 32 else i - 32),
        ("v_permlane16_swap_b32 v1, v0", lambda i: i - 16 if i & 16 else 99),
        ("v_mbcnt_lo_u32_b32 v1, -1, 0; v_mbcnt_hi_u32_b32 v1, 5, v1",
         lambda i: min(i, 32) + (i > 32) + (i > 34)),
        ("v_mov_b32_sdwa v1, v0 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE", lambda i: i << 16 | 99),
        ("v_mov_b32_sdwa v1, v0 dst_sel:WORD_1 dst_unused:UNUSED_PAD", lambda i: i << 16),
        ("v_mov_b32 v2, 0x8000; v_mov_b32_sdwa v1, sext(v2) src0_sel:BYTE_1", lambda i: 0xFFFFFF80),
        ("v_bfe_i32 v1, v0, 1, 2", lambda i: [0, 1, 2**32 - 2, 2**32 - 1][i // 2 % 4]),
        ("v_cndmask_b32_e64 v1, 0, -|v0|, exec", lambda i: 2**31 + i),
        ("v_mov_b32 v1, -1; v_add_u16 v1, v1, v0", lambda i: (i - 1) % 2**16),
        ("v_mov_b32 v2, 0x80000102; s_mov_b32 s0, 0x0c0d0901; v_perm_b32 v1, v0, v2, s0",
         lambda i: 0x00FFFF01),
        # A quiet NaN loses to a number in v_max; a signalling one does not, nor any in v_maximum.
        ("v_mov_b32 v2, 0x7fc00000; v_max_f32 v1, 1.0, v2", lambda i: 0x3F800000),
        ("v_mov_b32 v2, 0x7f800001; v_max_f32 v2, 1.0, v2; v_cmp_u_f32 vcc, v2, v2;"
         "v_cndmask_b32 v1, v1, v0, vcc", lambda i: i),
        ("v_mov_b32 v2, 0x7fc00000; v_maximum3_f32 v1, 1.0, v2, 2.0", lambda i: 0x7FC00000),
        ("v_bfrev_b32 v2, 1; v_min_f32 v1, 0, v2", lambda i: 2**31),
        # (1 + 2**-12)**2 is halfway between two floats, and the smallest addend decides.
        ("v_mov_b32 v2, 0x3f800800; v_fma_f32 v1, v2, v2, v0", lambda i: 0x3F801000 + (i > 0)),
    ],
)  # fmt: skip
def test_modifiers_and_special_cases(execute, source, v1):
    assert execute(f"v_mov_b32 v1, 99; {source}").v["u"][1].tolist() == list(map(v1, range(64)))


@pytest.mark.parametrize(
    "source",
    ["v_add_f32_e64 v1, v0, v0 clamp", "v_mov_b32 v1, v0 wave_shl:1", "flat_load_dword v1, v[2:3]"],
)
def test_unknown_modifier_raises(execute, testing, source):
    with pytest.raises(testing.Unsupported):
        execute(source)


# Each of these is valid for Python's integers, after wrapping, and for FlyDSL's.
EXPRESSIONS = """
    a + b; a - b; 7 - a; a * b; a * b + c; a + b + c; (a + b) << 3; (a << 2) + b; (a << 4) | b
    (a & b) | c; a | b | c; (a ^ b) + c; ~(a ^ b); a & ~b; a | ~b; (a & b) | (~a & c); ~a
    (a & b) ^ (b | c); a << (b & 31); a >> (b & 31); (a >> 5) & 1023; a & ((1 << (b & 15)) - 1)
    (a & 0xFFFFFF) * (b & 0xFFFFFF); (a & 0xFFF) * (b & 0xFFF) + c; (a << 7) | ((b >> 25) & 127)
    (a & 255) | ((b & 255) << 8); (a >> 16) * 3; a + 1000; a * 1000; a | 0x4000000; a // 7
    pick(a < b, a, b); pick(a > b, a, b); pick(a <= b, a, c); pick(a >= 900, b, c)
    pick(a == b, a, c); pick(a != b, a, c); pick((a & 8) != 0, b, c); pick((a < b) & (b < c), a, c)
""".replace("\n", ";").split(";")


@pytest.mark.parametrize("uniform", [False, True], ids=["vector", "scalar"])
@pytest.mark.parametrize("name", ["Uint32", "Int32", "Uint64", "Int64"])
def test_compiled_integer_expressions_match_python(gpu, monkeypatch, name, uniform):
    import flydsl.compiler as flyc
    import flydsl.expr as fx

    from native_flydsl import wave
    from native_flydsl.launch import Input, Output, compile_kernel
    from native_flydsl.memory import Array

    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    kind, dtype = getattr(fx, name), np.dtype(name.lower())
    sources = [e.strip() for e in EXPRESSIONS if e.strip() and (name == "Uint32" or "//" not in e)]
    edges = np.array([0, 1, -1, 2**31 - 1, 2**31, 2**32, 900, -(2**63)]).astype(dtype)
    rng = np.random.default_rng(0)
    anything = np.frombuffer(rng.bytes(3 * 64 * dtype.itemsize), dtype).reshape(3, 64)
    x = np.where(rng.random((3, 64)) < 0.4, rng.choice(edges, (3, 64)), anything)

    def body(x, out):
        i = fx.block_idx.x if uniform else fx.thread_idx.x
        loaded = (Array.at(x, kind)[i + 64 * row] for row in range(3))
        names = dict(zip("abc", map(wave.uniform, loaded) if uniform else loaded, strict=True))
        for row, source in enumerate(sources):
            Array.at(out, kind)[i + 64 * row] = eval(source, {"pick": fx.Boolean.select}, names)

    @flyc.kernel
    def kernel(x: fx.Int64, out: fx.Int64):
        body(x, out)

    @flyc.jit
    def evaluate(x: Input, out: Output, grid: fx.Int32, stream: fx.Stream):
        if grid > 0:
            kernel(fx.Int64(x), fx.Int64(out)).launch(grid=(grid,), block=1 if uniform else 64)

    out = np.zeros((len(sources), 64), dtype)
    compile_kernel(evaluate, 0)(torch.from_numpy(x), torch.from_numpy(out), 64 if uniform else 1)
    for source, row in zip(sources, out.tolist(), strict=True):
        cases = (dict(zip("abc", abc, strict=True)) for abc in x.T.tolist())
        exact = [eval(source, {"pick": lambda p, a, b: a if p else b}, case) for case in cases]
        assert [v % 2**kind.width for v in row] == [v % 2**kind.width for v in exact], source
