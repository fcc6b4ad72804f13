// The numbers that cross the C boundary. They are permanent, and this file's comments are copied into the header.

/// Success.
pub const FERRY_OK: i32 = 0;
/// Not finished yet. Not a failure.
pub const FERRY_PENDING: i32 = 1;
/// The items of a request ended in different ways: read each item's status.
pub const FERRY_PARTIAL: i32 = 2;
/// The store answered, and the object or key does not exist.
pub const FERRY_NOT_FOUND: i32 = 3;
/// Stopped by ferry_request_cancel, or by closing its handle.
pub const FERRY_CANCELLED: i32 = 4;
/// The request's deadline passed, or the peer stalled on every attempt.
pub const FERRY_TIMEOUT: i32 = 5;
/// A limit is reached. Try again later; the error text names the option that sets it.
pub const FERRY_BUSY: i32 = 6;
/// The handle, or its runtime, is closed.
pub const FERRY_CLOSED: i32 = 7;
/// A bad argument, option or name.
pub const FERRY_INVALID: i32 = 8;
/// The data is not the size of the memory given for it. The true size is reported.
pub const FERRY_SIZE_MISMATCH: i32 = 9;
/// Credentials are missing or wrong, or do not allow this.
pub const FERRY_DENIED: i32 = 10;
/// The peer is unreachable or failing, and retries did not help.
pub const FERRY_UNAVAILABLE: i32 = 11;
/// The data fails its checksum or is malformed.
pub const FERRY_CORRUPT: i32 = 12;
/// The CUDA driver reported an error.
pub const FERRY_DEVICE: i32 = 13;
/// This machine, store or peer cannot do that.
pub const FERRY_UNSUPPORTED: i32 = 14;
/// A blocking call was made inside a callback.
pub const FERRY_WOULD_DEADLOCK: i32 = 15;
/// The handle was inherited across a fork. Make another in this process.
pub const FERRY_FORKED: i32 = 16;
/// A fault in Ferry, or in the peer's handler.
pub const FERRY_INTERNAL: i32 = 17;
/// Another writer got there first, or the object changed while it was being read.
pub const FERRY_CONFLICT: i32 = 18;
/// A local system call failed, as on a full disk.
pub const FERRY_IO: i32 = 19;

/// ferry_span.memory: ordinary memory of this process.
pub const FERRY_MEMORY_HOST: u32 = 0;
/// ferry_span.memory: a CUDA device pointer.
pub const FERRY_MEMORY_CUDA: u32 = 1;

/// ferry_submit.priority: the default for lookups and listings.
pub const FERRY_PRIORITY_LOOKUP: u32 = 10;
/// For reads that are started ahead of their use.
pub const FERRY_PRIORITY_PREFETCH: u32 = 20;
/// The default for reads.
pub const FERRY_PRIORITY_GET: u32 = 30;
/// The default for writes and deletes.
pub const FERRY_PRIORITY_PUT: u32 = 40;
/// The default for trees, models, tensors and checkpoints.
pub const FERRY_PRIORITY_BULK: u32 = 50;

/// ferry_submit.flags: touch the spans only after the work now queued on ferry_submit.cuda_stream.
pub const FERRY_FLAG_CUDA_STREAM: u32 = 1;
/// ferry_submit.flags: a read accepts fewer bytes than its spans hold.
pub const FERRY_FLAG_ALLOW_SHORT: u32 = 2;
/// ferry_submit.flags: a write goes as one PUT, never as a multipart upload.
pub const FERRY_FLAG_SINGLE_PUT: u32 = 4;
/// ferry_submit.flags: a write gives CONFLICT if the key exists.
pub const FERRY_FLAG_CREATE_ONLY: u32 = 8;
/// ferry_submit.flags: leave the values out of the entries.
pub const FERRY_FLAG_KEYS_ONLY: u32 = 16;
/// ferry_submit.flags: a listing descends into folders.
pub const FERRY_FLAG_RECURSIVE: u32 = 32;
/// ferry_submit.flags: a listing gives only folders.
pub const FERRY_FLAG_FOLDERS_ONLY: u32 = 64;
/// ferry_submit.flags: a read gives CORRUPT unless the bytes are UTF-8.
pub const FERRY_FLAG_TEXT: u32 = 128;
/// ferry_submit.flags: leading items go first, and the first that fails ends the request. Later items that have not
/// finished are CANCELLED.
pub const FERRY_FLAG_PREFIX: u32 = 256;
/// ferry_submit.flags: a lookup also copies its hits into the handle's tiers, in the background.
pub const FERRY_FLAG_PREFETCH: u32 = 512;
/// ferry_submit.flags: a KV read or lookup asks only the nearest stores that are cache:// or mem://, and so never waits
/// for the network. What they lack is NOT_FOUND.
pub const FERRY_FLAG_LOCAL: u32 = 1024;

/// In a block table, stands for a leading block that Ferry must skip, such as one that the engine has already.
pub const FERRY_NO_BLOCK: u32 = 4294967295;

/// ferry_entry.kind: an object, a file, or a key that is set.
pub const FERRY_ENTRY_PRESENT: u32 = 1;
/// ferry_entry.kind: a folder.
pub const FERRY_ENTRY_FOLDER: u32 = 2;
/// ferry_entry.kind: a key that was deleted or has expired.
pub const FERRY_ENTRY_DELETED: u32 = 3;

/// The least talkative log level: failures only.
pub const FERRY_LOG_ERROR: u32 = 1;
/// Trouble that Ferry worked around.
pub const FERRY_LOG_WARN: u32 = 2;
/// Changes of state, such as a store that came back.
pub const FERRY_LOG_INFO: u32 = 3;
/// Each retry, and the default of each option that is read.
pub const FERRY_LOG_DEBUG: u32 = 4;
