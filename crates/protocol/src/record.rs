//! The cluster record, from which the VMs of a OneFlow service learn where the controller is and how to know it.

use std::net::Ipv4Addr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_model::printable;
use oneburst_model::record::CLUSTER;
use serde::{Deserialize, Serialize};

/// A worker that reads only version 1 stops at this, and changes nothing on its VM.
const VERSION: u32 = 2;
const MAX_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("the published {CLUSTER} is garbled: {0}")]
    Garbled(String),
    #[error(
        "the controller publishes version {0} of the cluster record, and this worker reads version {VERSION}: upgrade \
         the workers' image"
    )]
    TooNew(u32),
    #[error(
        "the controller publishes version {0} of the cluster record, and this worker reads version {VERSION}: upgrade \
         the controller"
    )]
    TooOld(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterRecord {
    version: u32,
    /// The controller's addresses, in the order of its NICs.
    pub addresses: Vec<Ipv4Addr>,
    /// The certificate of the cluster's authority: DER, in unpadded base64url.
    pub authority: String,
}

impl ClusterRecord {
    pub fn new(addresses: Vec<Ipv4Addr>, authority: String) -> Self {
        Self { version: VERSION, addresses, authority }
    }

    /// The attribute holds this in unpadded base64url.
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has no map")
    }

    pub fn from_attribute(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let garbled = |problem: String| RecordError::Garbled(printable(&problem));
        if text.len() > MAX_BYTES {
            return Err(garbled(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
        }
        let json = URL_SAFE_NO_PAD.decode(text.trim()).map_err(|error| garbled(error.to_string()))?;
        let Header { version } = serde_json::from_slice(&json).map_err(|error| garbled(error.to_string()))?;
        match version {
            ..VERSION => Err(RecordError::TooOld(version)),
            VERSION => serde_json::from_slice(&json).map_err(|error| garbled(error.to_string())),
            _ => Err(RecordError::TooNew(version)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(json: impl AsRef<[u8]>) -> Result<ClusterRecord, RecordError> {
        ClusterRecord::from_attribute(&URL_SAFE_NO_PAD.encode(json))
    }

    #[test]
    fn a_record_is_read_back_and_fields_from_a_later_release_are_skipped() {
        let record = ClusterRecord::new(vec![[10, 0, 0, 2].into()], "abc".to_owned());
        assert_eq!(read(record.to_json()).unwrap(), record);
        assert_eq!(read(r#"{"version":2,"addresses":["10.0.0.2"],"authority":"abc","later":1}"#).unwrap(), record);
    }

    #[test]
    fn another_version_says_which_side_to_upgrade() {
        let released = [
            include_str!("../../../tests/fixtures/released/cluster-record.txt"),
            include_str!("../../../tests/fixtures/afa6017/cluster-record.txt"),
        ];
        for attribute in released {
            assert!(
                ClusterRecord::from_attribute(attribute).unwrap_err().to_string().ends_with("upgrade the controller")
            );
        }
        assert!(read(r#"{"version":3}"#).unwrap_err().to_string().ends_with("upgrade the workers' image"));
    }

    #[test]
    fn a_record_past_the_limit_is_not_decoded() {
        let error = ClusterRecord::from_attribute(&"A".repeat(MAX_BYTES + 1)).unwrap_err();
        assert!(error.to_string().ends_with("larger than 4 MiB"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn random_text_is_no_record(text in any::<String>()) {
            prop_assert!(read(text).is_err());
        }
    }
}
