//! The caller's memory: spans, the lease that guards them, and copies in and out.

pub mod allocate;
mod buffer;
mod checksum;
mod copy;
mod counted;
mod cuda;
mod data_path;
mod frame;
mod io;
mod landing;
mod layers;
mod span_copier;
mod spans;
mod vec_sink;

pub use self::buffer::{Buffer, PendingBuffers, ReadyBuffers};
pub use self::checksum::{Crc, Shift};
pub use self::counted::Counted;
pub use self::cuda::{Arena, HostCopy};
pub use self::data_path::DataPath;
pub use self::frame::Frame;
pub use self::io::{
    ByteStream, FRAME, PartSums, Sink, Source, Writer, YieldBudget, guarded_bytes, pieces, pipe, pipe_parts,
};
pub use self::landing::Landing;
pub use self::layers::{Dtype, LayerSums, Layering, SliceLayout, SliceSums};
pub use self::spans::{Memory, Span, Spans};
pub use self::vec_sink::VecSink;
use crate::runtime::{Options, Result, Shared};

pub fn set_up(runtime: &Shared, options: &mut Options) -> Result<()> {
    DataPath::set_up(runtime, options)?;
    cuda::set_up(runtime, options)
}
