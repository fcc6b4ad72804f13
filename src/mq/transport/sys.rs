//! The calls into libzmq that the `zmq` crate lacks, and `poll`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

const ZMQ_TCP_MAXRT: c_int = 80;

#[repr(C, align(8))]
struct RawMessage([u8; 64]);

type Free = unsafe extern "C" fn(data: *mut c_void, hint: *mut c_void);

unsafe extern "C" {
    fn zmq_bind(socket: *mut c_void, address: *const c_char) -> c_int;
    fn zmq_setsockopt(socket: *mut c_void, option: c_int, value: *const c_void, len: usize) -> c_int;
    fn zmq_socket_monitor(socket: *mut c_void, address: *const c_char, events: c_int) -> c_int;
    fn zmq_msg_init_data(message: *mut RawMessage, data: *mut u8, len: usize, free: Free, hint: *mut c_void) -> c_int;
    fn zmq_msg_send(message: *mut RawMessage, socket: *mut c_void, flags: c_int) -> c_int;
    fn zmq_msg_close(message: *mut RawMessage) -> c_int;
    // A draft call, which the bundled libzmq compiles with C++ linkage.
    #[link_name = "_Z25zmq_socket_get_peer_statePvPKvm"]
    fn zmq_socket_get_peer_state(socket: *mut c_void, identity: *const u8, len: usize) -> c_int;
}

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The crate's own panics on errors that it does not list, such as a read-only folder.
pub fn bind(socket: &mut zmq::Socket, address: &CStr) -> io::Result<()> {
    // SAFETY: the socket is live and ours alone.
    checked(unsafe { zmq_bind(socket.as_mut_ptr(), address.as_ptr()) })
}

/// Makes the kernel drop a TCP connection whose bytes go unacknowledged for this long.
pub fn set_retransmit_limit(socket: &mut zmq::Socket, limit: Duration) -> io::Result<()> {
    let ms = c_int::try_from(limit.as_millis()).unwrap_or(c_int::MAX);
    // SAFETY: the socket is live and ours alone, and the option is an int.
    checked(unsafe { zmq_setsockopt(socket.as_mut_ptr(), ZMQ_TCP_MAXRT, (&raw const ms).cast(), size_of_val(&ms)) })
}

pub fn stop_monitor(socket: &mut zmq::Socket) {
    // SAFETY: the socket is live and ours alone, and NULL asks to stop.
    unsafe { zmq_socket_monitor(socket.as_mut_ptr(), std::ptr::null(), 0) };
}

/// Whether a ROUTER still has this peer, or unread messages from it.
pub fn has_peer(socket: &mut zmq::Socket, identity: &[u8]) -> bool {
    // SAFETY: the socket is live and ours alone, and the identity is only read.
    unsafe { zmq_socket_get_peer_state(socket.as_mut_ptr(), identity.as_ptr(), identity.len()) >= 0 }
}

/// Sends `bytes` without a copy. `keep` is dropped, on any thread, once libzmq has finished with them.
pub fn send_owned<T: Send + 'static>(
    socket: &mut zmq::Socket,
    bytes: Vec<u8>,
    keep: T,
    flags: c_int,
) -> io::Result<()> {
    unsafe extern "C" fn free<T>(_: *mut c_void, owner: *mut c_void) {
        // SAFETY: it is the box made below, and this is called once.
        drop(unsafe { Box::from_raw(owner.cast::<(Vec<u8>, T)>()) });
    }
    let owner = Box::into_raw(Box::new((bytes, keep)));
    let mut message = RawMessage([0; 64]);
    // SAFETY: the bytes stay in place until `free`. libzmq calls that for a message that was made, unless it is
    // neither sent nor closed.
    unsafe {
        let bytes = &mut (*owner).0;
        checked(zmq_msg_init_data(&mut message, bytes.as_mut_ptr(), bytes.len(), free::<T>, owner.cast()))
            .inspect_err(|_| drop(Box::from_raw(owner)))?;
        checked(zmq_msg_send(&mut message, socket.as_mut_ptr(), flags)).inspect_err(|_| _ = zmq_msg_close(&mut message))
    }
}

/// Which descriptors are readable, after waiting for one to be. Negative ones are skipped.
pub fn poll<const N: usize>(fds: [RawFd; N], timeout: Option<Duration>) -> [bool; N] {
    let mut items = fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let ms = timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000).try_into().unwrap_or(c_int::MAX));
    // SAFETY: the array has N items. A failure leaves them unready, and the caller looks again.
    unsafe { libc::poll(items.as_mut_ptr(), N as libc::nfds_t, ms) };
    items.map(|item| item.revents != 0)
}
