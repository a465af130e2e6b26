//! A program's message, whose buffers the library reads and writes as the kernel would.

use core::ffi::{c_int, c_void};
use core::slice;

use super::abi::{IoVec, MAX_VECTOR, MsgHdr};

/// The size of `struct cmsghdr`.
const CONTROL_HEADER: usize = 16;

/// An `mmsghdr`, each of whose pointers is null or valid for the length beside it.
#[repr(C)]
pub struct Message {
    pub(super) header: MsgHdr,
    pub len: u32,
}

/// # Safety
/// `start` is null, or valid for `len` bytes.
#[inline]
unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    if start.is_null() {
        &[]
    } else {
        // SAFETY: the caller's condition.
        unsafe { slice::from_raw_parts(start.cast(), len) }
    }
}

/// # Safety
/// As for [`bytes`].
#[inline]
unsafe fn bytes_mut<'a>(start: *mut c_void, len: usize) -> &'a mut [u8] {
    if start.is_null() {
        &mut []
    } else {
        // SAFETY: the caller's condition.
        unsafe { slice::from_raw_parts_mut(start.cast(), len) }
    }
}

/// Copies as much as fits, and returns how much that was.
#[inline]
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

impl Message {
    /// # Safety
    /// Each pointer of `header` is null, or valid for the length beside it while this lives.
    #[inline]
    pub(super) unsafe fn new(header: MsgHdr) -> Self {
        Self { header, len: 0 }
    }

    #[inline]
    fn buffers(&self) -> &[IoVec] {
        let MsgHdr {
            buffers,
            buffer_count,
            ..
        } = self.header;
        if buffers.is_null() {
            &[]
        } else {
            // SAFETY: the type's condition.
            unsafe { slice::from_raw_parts(buffers, buffer_count) }
        }
    }

    /// The length of all its buffers. `None` if the kernel would refuse the message, which it then
    /// should.
    #[inline]
    pub fn capacity(&self) -> Option<usize> {
        let header = &self.header;
        let is_sound = header.buffer_count <= MAX_VECTOR
            && self.buffers().len() == header.buffer_count
            && (header.name.is_null() || i32::try_from(header.name_len).is_ok());
        if !is_sound {
            return None;
        }
        let mut total: usize = 0;
        for buffer in self.buffers() {
            if buffer.base.is_null() && buffer.len > 0 {
                return None;
            }
            total = total
                .checked_add(buffer.len)
                .filter(|&total| total <= isize::MAX as usize)?;
        }
        Some(total)
    }

    /// Returns how much of `payload` fitted.
    #[inline]
    pub fn scatter(&mut self, payload: &[u8]) -> usize {
        let mut done = 0;
        for buffer in self.buffers() {
            let rest = payload.get(done..).unwrap_or_default();
            // SAFETY: the type's condition.
            done += copy(rest, unsafe {
                bytes_mut(buffer.base, buffer.len.min(rest.len()))
            });
        }
        done
    }

    #[inline]
    pub fn gather(&self, out: &mut [u8]) {
        let mut done = 0;
        for buffer in self.buffers() {
            // SAFETY: the type's condition.
            done += copy(
                unsafe { bytes(buffer.base, buffer.len) },
                out.get_mut(done..).unwrap_or_default(),
            );
        }
    }

    /// `None` if it has no address.
    #[inline]
    pub fn name(&self) -> Option<&[u8]> {
        let MsgHdr { name, name_len, .. } = self.header;
        // SAFETY: the type's condition.
        (!name.is_null()).then(|| unsafe { bytes(name, name_len as usize) })
    }

    /// An address that doesn't fit is cut short, and its length is given all the same.
    #[inline]
    pub fn set_name(&mut self, address: &[u8]) {
        let header = &mut self.header;
        if !header.name.is_null() {
            // SAFETY: the type's condition.
            copy(address, unsafe {
                bytes_mut(header.name, address.len().min(header.name_len as usize))
            });
            header.name_len = address.len() as u32;
        }
    }

    /// `None` if its length has no buffer.
    #[inline]
    pub fn control(&self) -> Option<&[u8]> {
        let MsgHdr {
            control,
            control_len,
            ..
        } = self.header;
        // SAFETY: the type's condition.
        Some(unsafe { bytes(control, control_len) }).filter(|control| control.len() == control_len)
    }

    /// Has `write` fill in the control messages, and returns whether they were cut short.
    #[inline]
    pub fn set_control(&mut self, write: impl FnOnce(&mut ControlWriter<'_>)) -> bool {
        // SAFETY: the type's condition.
        let mut writer =
            ControlWriter::new(unsafe { bytes_mut(self.header.control, self.header.control_len) });
        write(&mut writer);
        let is_cut_short;
        (self.header.control_len, is_cut_short) = writer.finish();
        is_cut_short
    }

    #[inline]
    pub fn set_flags(&mut self, flags: c_int) {
        self.header.flags = flags;
    }
}

/// It follows `put_cmsg` in net/core/scm.c.
pub struct ControlWriter<'a> {
    room: &'a mut [u8],
    used: usize,
    is_cut_short: bool,
}

impl<'a> ControlWriter<'a> {
    #[inline]
    pub fn new(room: &'a mut [u8]) -> Self {
        Self {
            room,
            used: 0,
            is_cut_short: false,
        }
    }

    pub fn put(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let rest = self.room.get_mut(self.used..).unwrap_or_default();
        let Some((header, body)) = rest.split_first_chunk_mut::<CONTROL_HEADER>() else {
            self.is_cut_short = true;
            return;
        };
        let copied = copy(data, body);
        self.is_cut_short |= copied < data.len();
        header[..8].copy_from_slice(&((CONTROL_HEADER + copied) as u64).to_ne_bytes());
        header[8..12].copy_from_slice(&level.to_ne_bytes());
        header[12..].copy_from_slice(&kind.to_ne_bytes());
        self.used += CONTROL_HEADER + data.len().next_multiple_of(8).min(body.len());
    }

    /// The bytes used, and whether anything was cut short.
    #[inline]
    pub fn finish(self) -> (usize, bool) {
        (self.used, self.is_cut_short)
    }
}

pub struct ControlMessage<'a> {
    pub level: c_int,
    pub kind: c_int,
    pub data: &'a [u8],
}

/// One that is malformed is `None`, and the last.
#[inline]
pub fn control_messages(mut rest: &[u8]) -> impl Iterator<Item = Option<ControlMessage<'_>>> {
    core::iter::from_fn(move || {
        let header = rest.first_chunk::<CONTROL_HEADER>()?;
        let len = u64::from_ne_bytes(header.as_chunks().0[0]) as usize;
        let [level, kind] = [2, 3].map(|word| c_int::from_ne_bytes(header.as_chunks().0[word]));
        let Some(data) = rest.get(CONTROL_HEADER..len) else {
            rest = &[];
            return Some(None);
        };
        rest = rest.get(len.next_multiple_of(8)..).unwrap_or_default();
        Some(Some(ControlMessage { level, kind, data }))
    })
}
