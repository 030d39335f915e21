//! Opens and closes a real endpoint.

use super::bindings::*;
use super::library::Library;
use super::{RealEndpoint, call, credentials, devices};
use crate::engine::provider::CHUNK_BYTES;
use ckpt_abi::fabric::{EndpointId, Name, OpenOptions, Opened, TCP};
use std::ffi::{CStr, CString};
use std::net::IpAddr;
use std::ptr::{self, null_mut};
use std::sync::{Arc, atomic::Ordering::Relaxed};

/// The newest interface that is asked for, 1.18. From that one on, efa lets the device read and write by itself.
const API_VERSION: u32 = 1 << 16 | 18;

/// What an endpoint is opened for.
#[derive(Clone)]
pub struct Purpose {
    pub id: EndpointId,
    pub options: OpenOptions,
    /// Whether completions must tell a message's source.
    pub needs_sources: bool,
    /// The bits that tags must be able to have.
    pub tag_mask: u64,
}

/// The objects of a real endpoint, in the order of opening. Dropping this closes them.
pub struct Objects {
    fids: Vec<*mut fid>,
    /// The list from which the endpoint was chosen.
    infos: *mut fi_info,
    pub library: Arc<Library>,
}

impl RealEndpoint {
    /// Opens the first of the options' providers that works. The failures of the others are added to `failures`.
    pub fn open(purpose: &Purpose, failures: &mut Vec<String>) -> Option<Self> {
        purpose.options.providers.iter().find_map(|provider| {
            let arguments = (provider.clone(), purpose.clone());
            let opened = credentials::as_opener(move || devices::marking(|| open(&arguments.0, &arguments.1)));
            opened.map_err(|cause| failures.push(format!("{provider}: {cause}"))).ok()
        })
    }
}

fn open(provider: &str, purpose: &Purpose) -> Result<RealEndpoint, String> {
    devices::raise_lock_limit();
    let library = Library::get(provider, purpose.options.epoch)?;
    let mut objects =
        Objects { fids: Vec::new(), infos: list_infos(&library, provider, purpose)?, library: library.clone() };
    // SAFETY: each call gets objects that the calls before it have opened, and the attributes that it is declared with.
    unsafe {
        let info = choose(objects.infos, provider, purpose)?;
        let full_name = CStr::from_ptr((*(*info).fabric_attr).prov_name);
        library.has_used_rdmacm.fetch_or(full_name.to_bytes().starts_with(b"verbs"), Relaxed);

        let fabric = objects.add("fi_fabric", |new| (library.open_fabric)((*info).fabric_attr, new, null_mut()))?;
        let domain = objects.add("fi_domain", |new| call!(fabric.ops.domain(info, new, null_mut())))?;
        let mut av_attr = fi_av_attr { type_: FI_AV_TABLE, ..Default::default() };
        let av = objects.add("fi_av_open", |new| call!(domain.ops.av_open(&mut av_attr, new, null_mut())))?;
        let mut cq_attr = fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, ..Default::default() };
        let cq = objects.add("fi_cq_open", |new| call!(domain.ops.cq_open(&mut cq_attr, new, null_mut())))?;
        let ep = objects.add("fi_endpoint", |new| call!(domain.ops.endpoint(info, new, null_mut())))?;
        let fid = ep.cast::<fid>();
        library.check("fi_ep_bind", call!(fid.ops.bind(av.cast(), 0)))?;
        library.check("fi_ep_bind", call!(fid.ops.bind(cq.cast(), (FI_SEND | FI_RECV).into())))?;
        library.check("fi_enable", call!(fid.ops.control(FI_ENABLE as _, null_mut())))?;

        let mut address = [0; Name::BYTES];
        let mut length = address.len();
        library.check("fi_getname", call!(ep.cm.getname(address.as_mut_ptr().cast(), &mut length)))?;
        let family = full_name
            .to_bytes()
            .iter()
            .fold((*info).addr_format, |hash, &byte| hash.wrapping_mul(31) ^ u32::from(byte));
        let name = Name::new(purpose.id, purpose.options.epoch, family, &address[..length]);
        let opened = Opened {
            name: name.ok_or("its addresses are too long")?,
            provider: provider.into(),
            domain: CStr::from_ptr((*(*info).domain_attr).name).to_string_lossy().into(),
        };
        Ok(RealEndpoint {
            ep,
            cq,
            av,
            inject_bytes: (*(*info).tx_attr).inject_size,
            message_bytes: (*(*info).ep_attr).max_msg_size,
            tag_mask: tag_mask(&*(*info).ep_attr),
            knows_sources: purpose.needs_sources,
            opened,
            objects: Some(objects),
        })
    }
}

fn list_infos(library: &Library, provider: &str, purpose: &Purpose) -> Result<*mut fi_info, String> {
    // Without a layer named, verbs would also be offered beneath rxd, which is much slower.
    let name =
        CString::new(if provider == "verbs" { "verbs;ofi_rxm" } else { provider }).map_err(|_| "no such name")?;
    let mut infos = null_mut();
    // SAFETY: with no argument `fi_dupinfo` makes empty hints that have all attributes. They own the copy of the name.
    let status = unsafe {
        let hints = (library.dupinfo)(ptr::null()).as_mut().ok_or("out of memory")?;
        hints.caps =
            u64::from(FI_MSG | FI_TAGGED) | FI_DIRECTED_RECV | if purpose.needs_sources { FI_SOURCE } else { 0 };
        hints.mode = FI_CONTEXT | FI_CONTEXT2;
        (*hints.ep_attr).type_ = FI_EP_RDM;
        (*hints.tx_attr).msg_order = FI_ORDER_SAS.into();
        (*hints.rx_attr).msg_order = FI_ORDER_SAS.into();
        (*hints.tx_attr).op_flags = FI_COMPLETION.into();
        (*hints.rx_attr).op_flags = FI_COMPLETION.into();
        let domain = &mut *hints.domain_attr;
        domain.threading = FI_THREAD_DOMAIN;
        domain.control_progress = FI_PROGRESS_MANUAL;
        domain.data_progress = FI_PROGRESS_MANUAL;
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.cq_data_size = size_of::<u32>();
        domain.mr_mode = (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT) as _;
        (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        let status =
            (library.getinfo)(library.version.min(API_VERSION), ptr::null(), ptr::null(), 0, hints, &mut infos);
        (library.freeinfo)(hints);
        status
    };
    if status == -libc::ENODATA {
        return Err("libfabric lacks it, or it finds no device that has an address".into());
    }
    library.check("fi_getinfo", status).map(|()| infos)
}

/// Picks a device or network. The provider lists its best first.
unsafe fn choose(infos: *mut fi_info, provider: &str, purpose: &Purpose) -> Result<*mut fi_info, String> {
    let preferred = purpose.options.address.filter(|_| purpose.options.is_address_named || provider.starts_with(TCP));
    // SAFETY: the list is libfabric's, and each entry has all attributes.
    unsafe {
        let all = std::iter::successors(infos.as_ref(), |info| info.next.as_ref());
        let is_able = |info: &&fi_info| {
            tag_mask(&*info.ep_attr) >= purpose.tag_mask && (*info.ep_attr).max_msg_size >= CHUNK_BYTES
        };
        let drawbacks = |info: &&fi_info| {
            let address = source_address(info);
            (preferred.is_some() && address != preferred, address.is_some_and(|address| address.is_loopback()))
        };
        let best = all.filter(is_able).min_by_key(drawbacks).ok_or("its tags or its messages are too short")?;
        Ok(ptr::from_ref(best).cast_mut())
    }
}

/// Only the leading zeros of a tag's format say anything about its width.
fn tag_mask(endpoint: &fi_ep_attr) -> u64 {
    u64::MAX.checked_shr(endpoint.mem_tag_format.leading_zeros()).unwrap_or(u64::MAX)
}

unsafe fn source_address(info: &fi_info) -> Option<IpAddr> {
    // SAFETY: the address, if there is one, has the format that is stated.
    unsafe {
        match info.addr_format {
            FI_SOCKADDR_IN => {
                Some(info.src_addr.cast::<libc::sockaddr_in>().as_ref()?.sin_addr.s_addr.to_ne_bytes().into())
            }
            FI_SOCKADDR_IN6 => Some(info.src_addr.cast::<libc::sockaddr_in6>().as_ref()?.sin6_addr.s6_addr.into()),
            _ => None,
        }
    }
}

impl Objects {
    fn add<T>(&mut self, call: &str, open: impl FnOnce(*mut *mut T) -> i32) -> Result<*mut T, String> {
        let mut new = null_mut();
        self.library.check(call, open(&mut new))?;
        self.fids.push(new.cast());
        Ok(new)
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        for &fid in self.fids.iter().rev() {
            // SAFETY: it is open, and those that depend on it have been closed.
            if unsafe { call!(fid.ops.close()) } != 0 {
                return self.library.is_clean.store(false, Relaxed);
            }
        }
        // SAFETY: the list is this instance's, and nothing refers to it any more.
        unsafe { (self.library.freeinfo)(self.infos) };
    }
}
