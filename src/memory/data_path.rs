//! How bytes reach cold memory. What is fastest depends on the processor; docs/stores.md has the choices.

use std::sync::LazyLock;

use crate::runtime::{Options, Result, Shared};

const SHORTEST_STREAM: u64 = 8 << 10;

#[derive(Clone, Copy)]
pub struct DataPath {
    /// Copies use non-temporal stores.
    pub streams: bool,
    /// Large replies are received straight into their spans, not through a buffer.
    pub is_direct: bool,
}

impl DataPath {
    pub(super) fn set_up(runtime: &Shared, options: &mut Options) -> Result<()> {
        let auto = Self::default();
        let path = Self {
            streams: options.choice("copy", &[("auto", auto.streams), ("streaming", true), ("plain", false)])?,
            is_direct: options.choice("receive", &[("auto", auto.is_direct), ("direct", true), ("buffered", false)])?,
        };
        runtime.attachment(|| path);
        Ok(())
    }

    pub fn of(runtime: &Shared) -> Self {
        runtime.attached().map_or_else(|_| Self::default(), |path| *path)
    }

    /// For a whole chunk. The fence after a non-temporal copy costs more than a short one saves.
    pub(super) fn for_size(self, size: u64) -> Self {
        Self { streams: self.streams && size >= SHORTEST_STREAM, ..self }
    }

    /// `signature` is what CPUID's leaf 1 gives in EAX.
    #[cfg(any(target_arch = "x86_64", test))]
    fn for_x86(is_intel: bool, signature: u32) -> Self {
        // Skylake, Cascade Lake and Cooper Lake servers are family 6, model 0x55.
        let is_skylake_server = is_intel && signature & 0x0fff_0ff0 == 0x0005_0650;
        // AMD's extended family is 0xa for Zen 3 and Zen 4, which the extended model tells apart, and 0xb for Zen 5.
        let is_zen_4_or_later =
            matches!(((signature >> 20) & 0xff, (signature >> 16) & 0xf), (0xa, 1 | 6 | 7 | 0xa) | (0xb.., _));
        Self { streams: !is_skylake_server, is_direct: is_intel || is_zen_4_or_later }
    }
}

impl Default for DataPath {
    fn default() -> Self {
        // In a virtual machine, each CPUID traps.
        static CHOSEN: LazyLock<DataPath> = LazyLock::new(|| {
            cfg_select! {
                target_arch = "x86_64" => {
                    use std::arch::x86_64::__cpuid;
                    DataPath::for_x86(__cpuid(0).ebx.to_le_bytes() == *b"Genu", __cpuid(1).eax)
                }
                // With no streaming copy, a buffer would only add a pass.
                _ => DataPath { streams: false, is_direct: true },
            }
        });
        *CHOSEN
    }
}

#[cfg(test)]
mod tests {
    use super::DataPath;

    #[test]
    fn each_family_gets_the_path_that_was_measured_on_it() {
        let (skylake, cascade_lake, emerald_rapids) = (0x5_0654, 0x5_0657, 0xc_06f2);
        let (zen_3, zen_4, zen_5) = (0xa0_0f11, 0xa1_0f11, 0xb0_0f21);
        let intel = [skylake, cascade_lake, emerald_rapids].map(|signature| DataPath::for_x86(true, signature));
        let amd = [zen_3, zen_4, zen_5].map(|signature| DataPath::for_x86(false, signature));
        assert_eq!(intel.map(|path| (path.streams, path.is_direct)), [(false, true), (false, true), (true, true)]);
        assert_eq!(amd.map(|path| (path.streams, path.is_direct)), [(true, false), (true, true), (true, true)]);
    }
}
