/// Why a kind of GPU does not meet a request. `Display` gives a clause about that GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
pub(crate) enum Shortfall {
    #[strum(to_string = "it is a MIG slice")]
    IsSlice,
    #[strum(to_string = "it is not that MIG slice")]
    OtherSlice,
    #[strum(to_string = "it cannot give that MIG slice")]
    CannotBeCut,
    #[strum(to_string = "it is another card")]
    OtherCard,
    #[strum(to_string = "it is of another maker")]
    OtherVendor,
    #[strum(to_string = "its maker is not known")]
    UnknownVendor,
    #[strum(to_string = "only NVIDIA cards have that mode")]
    Mode,
    #[strum(to_string = "its memory is not known to be enough")]
    UnknownMemory,
    #[strum(to_string = "it has less memory")]
    Memory,
    #[strum(to_string = "its compute capability is lower or not known")]
    Capability,
    #[strum(to_string = "it is not divided into shards")]
    NoShards,
    #[strum(to_string = "it is not set up for MPS")]
    NoMps,
}

impl Shortfall {
    /// Whether it is the kind of device that was asked for, so that a refusal does well to name it.
    pub(crate) fn is_near_miss(self) -> bool {
        !matches!(
            self,
            Self::IsSlice | Self::OtherSlice | Self::CannotBeCut | Self::OtherCard | Self::OtherVendor
        )
    }
}
