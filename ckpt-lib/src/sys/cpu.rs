//! What the processor says of itself.

use std::arch::x86_64::__cpuid_count;

/// The components of the register state that the C library's loader saves: AVX, MPX, the three of AVX-512, and APX.
const LOADER_COMPONENTS: [u32; 6] = [2, 3, 5, 6, 7, 19];
/// The x87 and SSE state, and the header.
const FIXED_BYTES: u32 = 576;

/// How many bytes the loader's `xsave` writes on this processor.
pub fn loader_xsave_bytes() -> u32 {
    let end_of = |component| {
        // SAFETY: every x86-64 processor has the instruction. Later versions of Rust count it as safe.
        #[allow(unused_unsafe)]
        let layout = unsafe { __cpuid_count(0xd, component) };
        layout.ebx + layout.eax
    };
    let components = LOADER_COMPONENTS.into_iter().filter(|_| is_x86_feature_detected!("xsave"));
    components.map(end_of).fold(FIXED_BYTES, u32::max)
}
