//! The operations of each LMCache release.

use super::Dialect;
use super::shape::Shape::{self, *};

pub struct Operation {
    /// Newer operations have no id, and travel by name.
    pub id: Option<u32>,
    pub name: &'static str,
    pub payloads: &'static [Shape],
    pub reply: Shape,
}

const fn op(id: u32, name: &'static str, payloads: &'static [Shape], reply: Shape) -> Operation {
    Operation { id: Some(id), name, payloads, reply }
}

const fn by_name(name: &'static str, payloads: &'static [Shape], reply: Shape) -> Operation {
    Operation { id: None, name, payloads, reply }
}

/// The one operation of 0.5.7 that is left out, since it answers more than once.
pub const EVENT_STREAM: &str = "subscribe_kv_events";

const INTS: Shape = List(&Int);
const INT_LISTS: Shape = List(&INTS);
const RANGES: Shape = List(&Tuple(&[Int, Int]));
const WRAPPERS: Shape = List(&IpcWrapper);
/// A device event handle, and whether the transfer succeeded.
const TRANSFER: Shape = Tuple(&[Bytes, Bool]);
const ALLOCATIONS: Shape = List(&Record(&[("req_id", Str), ("new_block_ids", INTS), ("new_token_ids", INTS)], &[]));
const MATCHES: Shape =
    List(&Record(&[("old_st", Int), ("old_ed", Int), ("cur_st", Int), ("cur_ed", Int), ("hash", Bytes)], &[]));

const OLD_KEY: Shape = CacheKey(Dialect::V044);
const OLD_HINTS: Shape = Record(&[], &[("kv_layout", OneOf(&["NHD", "HND"]))]);

pub static V044: &[Operation] = &[
    op(1, "register_kv_cache", &[Int, WRAPPERS, Str, Int, OLD_HINTS], Nil),
    op(2, "unregister_kv_cache", &[Int], Nil),
    op(3, "store", &[OLD_KEY, Int, INTS, Bytes], TRANSFER),
    op(4, "retrieve", &[OLD_KEY, Int, INTS, Bytes, Int], TRANSFER),
    op(5, "lookup", &[OLD_KEY, Int], Nil),
    op(6, "query_prefetch_status", &[Str], OrNil(&Int)),
    op(7, "query_prefetch_lookup_hits", &[Str], OrNil(&Int)),
    op(8, "free_lookup_locks", &[OLD_KEY, Int], Nil),
    op(9, "end_session", &[Str], Nil),
    op(10, "clear", &[], Nil),
    op(11, "get_chunk_size", &[], Int),
    op(12, "ping", &[], Bool),
    op(13, "report_block_allocation", &[Int, Str, ALLOCATIONS], Nil),
    op(14, "noop", &[], Str),
    op(15, "cb_register_kv_cache", &[Int, WRAPPERS, Str, Int], Nil),
    op(16, "cb_unregister_kv_cache", &[Int], Nil),
    op(17, "cb_store_pre_computed", &[OLD_KEY, Int, Int, Bytes], TRANSFER),
    op(18, "cb_lookup_pre_computed", &[OLD_KEY], RANGES),
    op(19, "cb_retrieve_pre_computed", &[OLD_KEY, RANGES, Int, Int, Bytes], TRANSFER),
    op(20, "cb_store_final", &[OLD_KEY, Int, Int, Bytes], TRANSFER),
    op(21, "cb_lookup_pre_computed_v2", &[OLD_KEY], MATCHES),
    op(22, "cb_retrieve_pre_computed_v2", &[OLD_KEY, MATCHES, Int, Int, Bytes], TRANSFER),
];

const KEY: Shape = CacheKey(Dialect::V057);
const ENGINE: Shape = OneOf(&["vllm", "atom", "sglang", "trtllm", "mock"]);
const LAYOUT: Shape = OneOf(&["NHD", "HND", "BLHNC", "BLNHC"]);
const HINTS: Shape =
    Record(&[], &[("kv_layout", LAYOUT), ("num_kv_heads", Int), ("tokens_per_block", Int), ("head_dim", Int)]);
const ENGINE_GROUP: Shape = Record(
    &[("engine_group_id", Int)],
    &[
        ("layer_indices", INTS),
        ("tokens_per_block", Int),
        ("sw_size_tokens", Int),
        ("extra_object_group_tag", Int),
        ("recurrent_state", Bool),
    ],
);
const REGISTRATION: &[Shape] = &[Int, WRAPPERS, Str, Int, ENGINE, HINTS, List(&ENGINE_GROUP)];
const GROUP_LAYOUT: Shape = Record(
    &[("num_layers", Int), ("hidden_dim_size", Int), ("dtype_str", Str), ("tokens_per_block", Int)],
    &[
        ("window_tokens", Int),
        ("kv_size", Int),
        ("window_chunks", Int),
        ("recurrent", Bool),
        ("num_physical_slots", OrNil(&Int)),
    ],
);
const CONTEXT: Shape = Record(
    &[
        ("instance_id", Int),
        ("model_name", Str),
        ("world_size", Int),
        ("block_size", Int),
        ("num_layers", Int),
        ("hidden_dim_size", Int),
        ("dtype_str", Str),
        ("use_mla", Bool),
    ],
    &[("num_physical_slots", OrNil(&Int)), ("group_layouts", List(&GROUP_LAYOUT))],
);
const CONTEXT_REPLY: Shape = Record(&[], &[("shm_name", Str), ("pool_size", Int), ("null_block_id", Int)]);
const DICT: Shape = Map(&Any, &Any);
const RETRIEVAL: Shape = Record(&[("success", Bool)], &[("data", Bytes), ("context", DICT)]);
const UNIFIED_LOOKUP: Shape = Record(
    &[("prefix_coverage_tokens", Int), ("non_prefix_segments", MATCHES)],
    &[("segmented_prefix_segments", MATCHES)],
);
const IDENTITY: Shape = Record(
    &[("chunk_hash", Bytes), ("kv_rank", Int), ("model_name", Str)],
    &[("object_group_id", Int), ("cache_salt", Str)],
);
const OBJECT_KEYS: Shape = List(&Record(&[("identity", IDENTITY)], &[("extra_attributes", Map(&Str, &Any))]));
const MEMORY_LAYOUTS: Shape = Map(&Int, &Record(&[("shapes", INT_LISTS), ("dtypes", List(&Str))], &[]));
const ADDRESSES: Shape = List(&Record(&[("offset", Int), ("size", Int)], &[]));
const MODULE_CALL: Shape = Record(&[("method", Str), ("payload", Bytes)], &[]);
const MODULE_REPLY: Shape = Record(&[("success", Bool), ("payload", Bytes), ("error", Str)], &[]);

pub static V057: &[Operation] = &[
    op(1, "register_kv_cache", REGISTRATION, Nil),
    op(2, "unregister_kv_cache", &[Int], Nil),
    op(3, "register_q_cache", REGISTRATION, Nil),
    op(4, "unregister_q_cache", &[Int], Nil),
    op(5, "store_q", &[KEY, Int, INT_LISTS, Bytes], TRANSFER),
    op(6, "store", &[KEY, Int, INT_LISTS, Bytes], TRANSFER),
    op(7, "retrieve", &[KEY, Int, INT_LISTS, Bytes, Int], TRANSFER),
    op(8, "lookup", &[KEY, Int], Nil),
    op(9, "query_prefetch_status", &[Str], OrNil(&Int)),
    op(10, "wait_prefetch_status", &[Str, Float], OrNil(&Int)),
    op(12, "free_lookup_locks", &[KEY, Int, RANGES], Nil),
    op(13, "end_session", &[Str], Nil),
    op(14, "register_kv_cache_engine_driven_context", &[CONTEXT], CONTEXT_REPLY),
    op(15, "unregister_kv_cache_engine_driven_context", &[Int], Nil),
    op(16, "prepare_store", &[KEY, Int, INT_LISTS], Record(&[], &[("context", DICT)])),
    op(17, "commit_store", &[KEY, Int, Bytes], Bool),
    op(18, "prepare_retrieve", &[KEY, Int], RETRIEVAL),
    op(19, "commit_retrieve", &[KEY, Int], Bool),
    op(20, "clear", &[Bool], Nil),
    op(21, "get_chunk_size", &[], Int),
    op(22, "ping", &[OrNil(&Int)], Bool),
    op(23, "report_block_allocation", &[Int, Str, ALLOCATIONS], Nil),
    op(24, "noop", &[], Str),
    op(25, "cb_register_rope", &[Int, WRAPPERS, Int, Bool, INTS, INT_LISTS, INTS, Str], Nil),
    op(26, "cb_unregister_rope", &[Int], Nil),
    op(27, "cb_retrieve_pre_computed", &[KEY, MATCHES, INT_LISTS, Int, Bytes], TRANSFER),
    op(28, "cb_unified_lookup", &[KEY, Int], OrNil(&UNIFIED_LOOKUP)),
    op(29, "p2p_lookup_and_lock", &[OBJECT_KEYS, MEMORY_LAYOUTS], Int),
    op(30, "p2p_query_lookup_results", &[Int], OrNil(&ADDRESSES)),
    op(31, "p2p_unlock_objects", &[OBJECT_KEYS], Nil),
    op(32, "get_experimental", &[], List(&Str)),
    op(33, "cb_protocol_handshake", &[Int], Tuple(&[Int, Bool])),
    by_name("negotiate_chunk_size", &[Int], Int),
    by_name("cb_reorder_plan", &[KEY, Int, Int], INTS),
    by_name("server_module_call", &[MODULE_CALL], MODULE_REPLY),
    by_name("server_module_affinity_call", &[MODULE_CALL], MODULE_REPLY),
];
