//! The one loop of the packet path that gains from vector instructions.

/// The sum of `bytes` as native-endian 32-bit words, with zeros after the last byte. `None` where
/// this CPU has no faster way than plain code.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn sum_words(bytes: &[u8]) -> Option<u64> {
    // VBMI2 implies what is used below, and rules out the first AVX-512 CPUs, which slow their
    // clock for it.
    if !std::arch::is_x86_feature_detected!("avx512vbmi2") {
        return None;
    }
    let sum;
    // It is assembly so that it can be inlined into code that was compiled for any x86-64. It keeps
    // to registers 16 and up, which SSE code doesn't share and so needs no `vzeroupper`.
    // SAFETY: the CPU has these instructions. Whole blocks lie within `bytes`, and the masked load
    // touches only the bytes that are left. Every register that changes is declared.
    unsafe {
        std::arch::asm!(
            "kmovd k1, {tail_mask:e}",
            "vmovdqu8 ymm17 {{k1}}{{z}}, [{start} + {whole}]",
            "vpmovzxdq zmm16, ymm17",
            "jmp 3f",
            "2:",
            "vpmovzxdq zmm17, ymmword ptr [{start} + {whole}]",
            "vpaddq zmm16, zmm16, zmm17",
            "3:",
            "sub {whole}, 32",
            "jae 2b",
            "vextracti64x4 ymm17, zmm16, 1",
            "vpaddq ymm16, ymm16, ymm17",
            "vextracti32x4 xmm17, ymm16, 1",
            "vpaddq xmm16, xmm16, xmm17",
            "vpshufd xmm17, xmm16, 0xee",
            "vpaddq xmm16, xmm16, xmm17",
            "vmovq {whole}, xmm16",
            start = in(reg) bytes.as_ptr(),
            whole = inout(reg) bytes.len() & !31 => sum,
            tail_mask = in(reg) !(u32::MAX << (bytes.len() & 31)),
            out("zmm16") _,
            out("zmm17") _,
            out("k1") _,
            options(pure, readonly, nostack),
        );
    }
    Some(sum)
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn sum_words(_bytes: &[u8]) -> Option<u64> {
    None
}
