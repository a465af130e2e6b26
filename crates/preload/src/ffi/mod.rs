//! The border with C: the symbols that the library exports, the ones that it calls, and raw memory.
//! All the crate's unsafe code is here.

pub mod abi;
mod exports;
pub mod memory;
pub mod message;
pub mod os;
mod real;

#[cfg(as_library)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: it has no conditions.
    unsafe { real::abort() }
}

// The precompiled `core` names it, although nothing here unwinds by Rust's rules.
#[cfg(as_library)]
core::arch::global_asm!(".hidden rust_eh_personality", ".set rust_eh_personality, 0");
