use std::ffi::c_char;

use crate::ffi::types::ferry_status;
use crate::ffi::{convert, guard};
use crate::runtime::Error;
use crate::store::Location;

/// For ferry_url_parse: s3, gs, azure, abfss, file or mem.
pub const FERRY_URL_SCHEME: u32 = 1;
/// For ferry_url_parse: the bucket, or Azure's container. Empty for a file URL.
pub const FERRY_URL_BUCKET: u32 = 2;
/// For ferry_url_parse: what follows the bucket, without the slash before it or any after it.
pub const FERRY_URL_PATH: u32 = 3;
/// For ferry_url_parse: Azure's storage account, or else empty.
pub const FERRY_URL_ACCOUNT: u32 = 4;
/// For ferry_url_parse: "anonymous" for a URL such as s3://anonymous@bucket, or else empty.
pub const FERRY_URL_USER: u32 = 5;

/// Gives one FERRY_URL_ part of a store's URL, or INVALID if it is not such a URL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_url_parse(
    url: *const c_char,
    part: u32,
    buffer: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let location = Location::parse(convert::text(url, "url")?)?;
        let text = match part {
            FERRY_URL_SCHEME => location.scheme.name(),
            FERRY_URL_BUCKET => location.container_and_account().0,
            FERRY_URL_PATH => &location.path,
            FERRY_URL_ACCOUNT => location.container_and_account().1,
            FERRY_URL_USER if location.anonymous => "anonymous",
            FERRY_URL_USER => "",
            _ => return Err(Error::invalid(format!("part is {part}, which is not a FERRY_URL_ value"))),
        };
        convert::write_out(text.as_bytes(), buffer, capacity, len)
    })
}
