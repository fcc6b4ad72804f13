//! Span arrays from C.

use super::convert;
use super::types::ferry_span;
use crate::memory::Spans;
use crate::runtime::Result;

/// The result must go to the request that is being submitted, since the memory is lent only until that completes.
#[inline]
pub unsafe fn spans(start: *const ferry_span, count: usize) -> Result<Spans> {
    let mut spans = Spans::default();
    // SAFETY: passed on from the caller.
    for (index, span) in unsafe { convert::array(start, count, "spans") }?.iter().enumerate() {
        convert::zero(span.reserved)
            // SAFETY: as above.
            .and_then(|()| unsafe { spans.push(span.ptr as u64, span.len, span.memory) })
            .map_err(|error| error.context(format_args!("span {index}")))?;
    }
    Ok(spans)
}
