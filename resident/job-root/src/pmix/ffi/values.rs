//! PMIx's structs, wrapped so that the compiler checks the lifetime of what they point to.

use super::bindings::*;
use libc::c_char;
use std::{
    ffi::{CStr, CString},
    marker::PhantomData,
    ptr,
};

/// A process, named by its namespace and rank.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Proc(pub(super) pmix_proc_t);

impl Proc {
    pub fn new(namespace: &str, rank: u32) -> Self {
        Self(pmix_proc_t { nspace: c_array(namespace.as_bytes()), rank })
    }

    pub(super) fn name(&self) -> (String, u32) {
        (String::from_utf8_lossy(text_of(&self.0.nspace)).into(), self.0.rank)
    }
}

/// A typed value, which borrows what it points to.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Value<'a>(pub(super) pmix_value_t, pub(super) PhantomData<&'a ()>);

type ValueUnion = pmix_value__bindgen_ty_1;

impl<'a> Value<'a> {
    /// `fill` must set the member of the union that `data_type` stands for.
    pub(super) fn new(data_type: u32, fill: impl FnOnce(&mut ValueUnion)) -> Self {
        // SAFETY: the union holds only numbers and raw pointers, for which zero is valid.
        let mut data = unsafe { std::mem::zeroed() };
        fill(&mut data);
        Self(pmix_value_t { type_: data_type as pmix_data_type_t, data }, PhantomData)
    }

    pub fn flag(flag: bool) -> Self {
        Self::new(PMIX_BOOL, |data| data.flag = flag)
    }

    pub fn u16(number: u16) -> Self {
        Self::new(PMIX_UINT16, |data| data.uint16 = number)
    }

    pub fn u32(number: u32) -> Self {
        Self::new(PMIX_UINT32, |data| data.uint32 = number)
    }

    pub fn size(number: usize) -> Self {
        Self::new(PMIX_SIZE, |data| data.size = number)
    }

    pub fn rank(rank: u32) -> Self {
        Self::new(PMIX_PROC_RANK, |data| data.rank = rank)
    }

    pub fn text(text: &'a CStr) -> Self {
        Self::new(PMIX_STRING, |data| data.string = text.as_ptr().cast_mut())
    }

    pub fn bytes(bytes: &'a [u8]) -> Self {
        let object = pmix_byte_object_t { bytes: bytes.as_ptr().cast_mut().cast(), size: bytes.len() };
        Self::new(PMIX_BYTE_OBJECT, |data| data.bo = object)
    }

    pub fn process(process: &'a Proc) -> Self {
        Self::new(PMIX_PROC, |data| data.proc_ = ptr::from_ref(&process.0).cast_mut())
    }

    pub fn array(array: &'a Array<'a>) -> Self {
        Self::new(PMIX_DATA_ARRAY, |data| data.darray = ptr::from_ref(&array.0).cast_mut())
    }

    /// Copies `bytes` into memory from `malloc`, for a value that libpmix takes over and frees.
    pub(super) fn malloced_bytes(bytes: &[u8]) -> Self {
        // SAFETY: the call takes no pointers.
        let copy = unsafe { libc::malloc(bytes.len().max(1)) }.cast::<u8>();
        assert!(!copy.is_null(), "out of memory");
        // SAFETY: `copy` is a new allocation of at least that length.
        unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Self::new(PMIX_BYTE_OBJECT, |data| data.bo = pmix_byte_object_t { bytes: copy.cast(), size: bytes.len() })
    }

    /// Encodes a string or a byte object for the hub's name service, as its type and then its bytes.
    pub(super) fn encode(self) -> Option<Vec<u8>> {
        let bytes = self.as_text().map(CStr::to_bytes_with_nul).or(self.as_bytes())?;
        Some([&[self.0.type_ as u8], bytes].concat())
    }

    /// Reverses [`Self::encode`].
    pub(super) fn decode(encoded: &'a [u8]) -> Option<Self> {
        let (&data_type, bytes) = encoded.split_first()?;
        match data_type.into() {
            PMIX_STRING => CStr::from_bytes_with_nul(bytes).ok().map(Self::text),
            _ => Some(Self::bytes(bytes)),
        }
    }

    fn data_type(&self) -> u32 {
        self.0.type_.into()
    }

    pub(super) fn is_persist_first_read(&self) -> bool {
        // SAFETY: the type says which member is set.
        self.data_type() == PMIX_PERSIST && u32::from(unsafe { self.0.data.persist }) == PMIX_PERSIST_FIRST_READ
    }

    pub(super) fn as_text(&self) -> Option<&'a CStr> {
        if self.data_type() != PMIX_STRING {
            return None;
        }
        // SAFETY: the type says which member is set.
        let text = unsafe { self.0.data.string };
        // SAFETY: a string that is not null ends in a NUL, and is borrowed for `'a`.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
    }

    pub(super) fn as_bytes(&self) -> Option<&'a [u8]> {
        if self.data_type() != PMIX_BYTE_OBJECT {
            return None;
        }
        // SAFETY: the type says which member is set.
        let object = unsafe { self.0.data.bo };
        // SAFETY: a byte object points to that many bytes, which are borrowed for `'a`.
        Some(unsafe { slice(object.bytes.cast(), object.size) })
    }

    /// Reads an `int` or a `uint32_t`.
    pub(super) fn as_u32(&self) -> Option<u32> {
        match self.data_type() {
            // SAFETY: both types fill the same four bytes of the union.
            PMIX_INT | PMIX_UINT32 => Some(unsafe { self.0.data.uint32 }),
            _ => None,
        }
    }
}

/// A key and its value.
#[repr(transparent)]
pub struct Info<'a>(pmix_info_t, PhantomData<&'a ()>);

impl<'a> Info<'a> {
    /// `key` may end in a NUL, as the generated constants do.
    pub fn new(key: &[u8], value: Value<'a>) -> Self {
        Self(pmix_info_t { key: c_array(key), flags: 0, value: value.0 }, PhantomData)
    }

    pub(super) fn key(&self) -> &[u8] {
        text_of(&self.0.key)
    }

    pub(super) fn value(&self) -> Value<'a> {
        Value(self.0.value, PhantomData)
    }

    /// Returns the value of `key` among `infos`.
    pub(super) fn find(infos: &[Self], key: &[u8]) -> Option<Value<'a>> {
        infos.iter().find(|info| info.key() == until_nul(key)).map(Self::value)
    }

    /// Returns the pointer by which libpmix takes a list. It does not write through it, though its type allows that.
    pub(super) fn list_ptr(infos: &[Self]) -> *mut pmix_info_t {
        infos.as_ptr().cast_mut().cast()
    }
}

/// A typed array, which borrows its items.
pub struct Array<'a>(pmix_data_array_t, PhantomData<&'a ()>);

impl<'a> Array<'a> {
    pub fn of_infos(items: &'a [Info<'a>]) -> Self {
        Self::new(PMIX_INFO, items)
    }

    pub fn of_processes(items: &'a [Proc]) -> Self {
        Self::new(PMIX_PROC, items)
    }

    fn new<T>(data_type: u32, items: &'a [T]) -> Self {
        let array = items.as_ptr().cast_mut().cast();
        Self(pmix_data_array_t { type_: data_type as pmix_data_type_t, size: items.len(), array }, PhantomData)
    }
}

/// Borrows a C array, which is empty if `items` is null.
///
/// # Safety
/// `items` is null, or points to `length` items that outlive the slice.
pub(super) unsafe fn slice<'a, T>(items: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller promises it.
    if items.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(items, length) } }
}

/// Copies a C array of strings.
///
/// # Safety
/// `list` is null, or a null-terminated array of C strings.
pub(super) unsafe fn copy_strings(mut list: *const *mut c_char) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    // SAFETY: the caller promises it.
    unsafe {
        while !list.is_null() && !(*list).is_null() {
            all.push(CStr::from_ptr(*list).to_bytes().to_vec());
            list = list.add(1);
        }
    }
    all
}

/// Makes a C string of the bytes before the first NUL.
pub fn c_string(bytes: impl AsRef<[u8]>) -> CString {
    CString::new(until_nul(bytes.as_ref())).unwrap_or_default()
}

/// Fills a fixed-size C string with as many of `bytes` as leave room for a NUL.
pub(super) fn c_array<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    let mut array = [0; N];
    for (slot, &byte) in array[..N - 1].iter_mut().zip(bytes) {
        *slot = byte as c_char;
    }
    array
}

/// Reverses [`c_array`].
pub(super) fn text_of(array: &[c_char]) -> &[u8] {
    // SAFETY: `c_char` and `u8` have the same layout.
    until_nul(unsafe { slice(array.as_ptr().cast(), array.len()) })
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}
