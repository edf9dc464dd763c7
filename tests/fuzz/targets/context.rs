//! Whatever is read as a context is written and read again unchanged.
#![no_main]

use oneburst_onegate::Context;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(context) = Context::parse(&String::from_utf8_lossy(bytes)) {
        assert_eq!(Context::parse(&context.render()).unwrap(), context);
        assert!(context.ipv4_nics().len() <= context.iter().count());
    }
});
