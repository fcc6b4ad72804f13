//! Credentials from the host.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use reqsign_aws_v4::Credential;
use reqsign_core::time::Timestamp;

use super::handle::{self, handle};
use super::host::{self, UserData};
use super::types::{ferry_destroy_fn, ferry_runtime, ferry_status};
use super::{convert, guard};
use crate::runtime::{Error, Result, Status, c_line};
use crate::store::s3;

/// Where a ferry_credentials_fn puts its answer. It is valid only during that call.
pub struct ferry_credentials;
handle!(ferry_credentials => Mutex<Option<Credential>>);

/// Asked for the credentials of the handle that was opened on `url`, an s3:// URL: at its first request, before the last
/// ones expire, and when the server refuses them. Call ferry_credentials_set and return OK, or return NOT_FOUND to leave
/// it to the usual sources. Any other status is a failure, and UNAVAILABLE and TIMEOUT are retried.
///
/// It runs on a thread of its own, one call at a time for each handle. It may block, but not on a request of that
/// handle, and the handle's close waits for it.
pub type ferry_credentials_fn = Option<
    unsafe extern "C-unwind" fn(user: *mut c_void, url: *const c_char, out: *mut ferry_credentials) -> ferry_status,
>;

/// Sets the source of credentials for handles that are opened from now on with no keys in their options; NULL removes
/// it. Handles that are open keep theirs until they are released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_runtime_set_credentials(
    runtime: *mut ferry_runtime,
    provide: ferry_credentials_fn,
    user: *mut c_void,
    destroy: ferry_destroy_fn,
) -> ferry_status {
    // SAFETY: the header's rules.
    let user = unsafe { UserData::new(user, destroy) };
    guard::call(move || {
        // SAFETY: the header's rules.
        let runtime = unsafe { handle::get(runtime) }?;
        let callback = provide.map(|provide| -> s3::Callback {
            Arc::new(move |url| {
                let (url, answer) = (c_line(url), Arc::new(Mutex::new(None)));
                // SAFETY: the host gave this function for this pointer.
                let status = host::call(|| unsafe { provide(user.get(), url.as_ptr(), handle::lend(&answer)) });
                outcome(status, answer.lock().take())
            })
        });
        s3::set_callback(runtime.scope().runtime(), callback);
        Ok(())
    })
}

/// Answers a ferry_credentials_fn. The strings are copied, and `session_token` may be NULL. `expires_ms` counts from
/// 1970; with 0, the callback is asked again after 15 minutes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_credentials_set(
    credentials: *mut ferry_credentials,
    access_key_id: *const c_char,
    secret_access_key: *const c_char,
    session_token: *const c_char,
    expires_ms: i64,
) -> ferry_status {
    // SAFETY: the header's rules.
    guard::call(|| unsafe {
        let key = |text, what| match convert::text(text, what)? {
            "" => Err(Error::invalid(format!("{what} is empty"))),
            text => Ok(text.to_owned()),
        };
        let token = convert::optional_text(session_token, "session_token")?;
        let expiry = Timestamp::from_millisecond(expires_ms).ok().filter(|_| expires_ms >= 0);
        let expiry = expiry.ok_or_else(|| Error::invalid(format!("expires_ms is {expires_ms}, which is no time")))?;
        *handle::get(credentials)?.lock() = Some(Credential {
            access_key_id: key(access_key_id, "access_key_id")?,
            secret_access_key: key(secret_access_key, "secret_access_key")?,
            session_token: token.filter(|token| !token.is_empty()).map(str::to_owned),
            expires_in: (expires_ms != 0).then_some(expiry),
        });
        Ok(())
    })
}

fn outcome(code: ferry_status, answer: Option<Credential>) -> Result<Option<Credential>> {
    let status = Status::from_code(code);
    let gave = format!("it gave {}", status.map_or("an unknown status", Status::name));
    match status {
        Some(Status::Ok) if answer.is_some() => Ok(answer),
        Some(Status::Ok) => Err(Status::Denied.error("it gave OK, but no call of ferry_credentials_set succeeded")),
        Some(Status::NotFound) => Ok(None),
        Some(Status::Unavailable | Status::Timeout) => Err(Error::transient(gave)),
        _ => Err(Status::Denied.error(gave)),
    }
}
