//! Whatever is read as a cluster record can be published and read again.
#![no_main]

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_protocol::ClusterRecord;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Encoded here too, since few mutations of base64 are still JSON.
    for attribute in [String::from_utf8_lossy(bytes).into_owned(), URL_SAFE_NO_PAD.encode(bytes)] {
        if let Ok(record) = ClusterRecord::from_attribute(&attribute) {
            let again = ClusterRecord::from_attribute(&URL_SAFE_NO_PAD.encode(record.to_json())).unwrap();
            assert_eq!(again, record);
        }
    }
});
