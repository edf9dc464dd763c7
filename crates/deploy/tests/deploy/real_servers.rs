//! Answers in the form that the real servers write, which the emulator's are plainer than: xmlrpc-c's line breaks,
//! oned's CDATA and nesting, and OneFlow's habit of quoting what it refuses.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};
use serde_json::json;

use crate::rig::{Rig, serve};

const USER: &str = "<USER><ID>2</ID><GID>1</GID><GROUPS><ID>1</ID><ID>100</ID></GROUPS><NAME>alice</NAME>\
    <LOGIN_TOKEN/><TEMPLATE><SSH_PUBLIC_KEY><![CDATA[ssh-ed25519 AAAA a&b]]></SSH_PUBLIC_KEY>\
    <SUNSTONE><LANG><![CDATA[en_US]]></LANG></SUNSTONE></TEMPLATE><VM_QUOTA></VM_QUOTA></USER>";
const IMAGES: &str = "<IMAGE_POOL><IMAGE><ID>4</ID><UID>0</UID><NAME>oneburst</NAME><LOCK><LOCKED>1</LOCKED></LOCK>\
    <TYPE>0</TYPE><PERSISTENT>0</PERSISTENT><SOURCE><![CDATA[/var/lib/one/x]]></SOURCE><SIZE>4096</SIZE>\
    <STATE>2</STATE><VMS><ID>9</ID></VMS><TEMPLATE><ERROR><MESSAGE><![CDATA[old]]></MESSAGE></ERROR></TEMPLATE>\
    <SNAPSHOTS><CURRENT_BASE><![CDATA[-1]]></CURRENT_BASE></SNAPSHOTS></IMAGE></IMAGE_POOL>";
const NETWORKS: &str = "<VNET_POOL><VNET><ID>3</ID><UID>0</UID><NAME>private</NAME><STATE>1</STATE><PHYDEV/>\
    <TEMPLATE><CONTEXT><![CDATA[text]]></CONTEXT></TEMPLATE><AR_POOL><AR><SIZE><![CDATA[9]]></SIZE></AR></AR_POOL>\
    </VNET></VNET_POOL>";
const VM: &str = "<VM><ID>10</ID><NAME>controller_0_(service_17)</NAME><STATE>3</STATE><LCM_STATE>3</LCM_STATE>\
    <MONITORING/><TEMPLATE><CONTEXT><TOKEN><![CDATA[YES]]></TOKEN></CONTEXT><NIC><IP6><![CDATA[2001:db8::a]]></IP6>\
    </NIC><NIC><IP><![CDATA[192.0.2.11]]></IP></NIC><VMID><![CDATA[10]]></VMID></TEMPLATE><USER_TEMPLATE>\
    <ERROR><![CDATA[a]]></ERROR><ERROR><![CDATA[b]]></ERROR><READY><![CDATA[YES]]></READY></USER_TEMPLATE></VM>";

async fn oned(call: String) -> String {
    oned_with(VM, call)
}

fn oned_with(vm: &str, call: String) -> String {
    let records = [
        ("system.version", "7.4.0"),
        ("user.info", USER),
        ("imagepool", IMAGES),
        ("vnpool", NETWORKS),
        ("templatepool", "<VMTEMPLATE_POOL/>"),
        ("vm.info", vm),
    ];
    let value = match records.iter().find(|(method, _)| call.contains(&format!("<methodName>one.{method}"))) {
        Some((_, xml)) => {
            format!("<string>{}</string>", xml.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
        }
        None => "<i4>5</i4>".to_owned(),
    };
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\r\n<methodResponse>\r\n<params>\r\n<param><value><array><data>\r\n\
         <value><boolean>1</boolean></value>\r\n<value>{value}</value>\r\n<value><i4>0</i4></value>\r\n\
         </data></array></value></param>\r\n</params>\r\n</methodResponse>\r\n"
    )
}

async fn rig(cluster_file: &str, oned: Router, oneflow: Router) -> Rig {
    let mut rig = Rig::new(&format!("state.keep = false\n{cluster_file}")).await;
    (rig.oned, rig.oneflow) = (serve(oned).await, serve(oneflow).await);
    rig
}

/// What `deploy` prints for the recorded service, whose controller has the record `vm`.
async fn login_line(vm: String) -> String {
    let recording = include_str!("../../../../lab/emulator/tests/recordings/oneflow-rest.jsonl");
    let mut shown: serde_json::Value = serde_json::from_str(recording.lines().nth(3).unwrap()).unwrap();
    let mut document = shown["reply"]["DOCUMENT"].take();
    document["TEMPLATE"]["BODY"]["description"] = json!("An elastic Slurm cluster, by oneburst");
    let (pool, single) = (json!({ "DOCUMENT_POOL": { "DOCUMENT": [document] } }), json!({ "DOCUMENT": document }));
    let oneflow = Router::new().route("/service", get(pool.to_string())).route("/service/17", get(single.to_string()));

    let oned = Router::new().fallback(|call| async move { oned_with(&vm, call) });
    let run = rig("name = 'slurm1'", oned, oneflow).await.run("deploy").await;
    // The service was not made from a cluster file, so it differs from any.
    run.fails_with(&["old settings"]);
    run.output
}

#[tokio::test]
async fn a_recorded_service_leads_to_its_controllers_first_address() {
    assert_eq!(login_line(VM.to_owned()).await, "ssh root@2001:db8::a\n");
}

#[tokio::test]
async fn an_address_from_dhcp_is_the_one_that_the_controller_publishes() {
    let published = VM.replace("<READY>", "<ONEBURST_ADDRESSES>192.0.2.77 192.0.2.11</ONEBURST_ADDRESSES><READY>");
    for nic in ["<MAC>02:00:00:00:00:01</MAC>", "<IP>192.0.2.3</IP><METHOD>dhcp</METHOD>"] {
        let vm = published.replace("<IP6><![CDATA[2001:db8::a]]></IP6>", nic);
        assert_eq!(login_line(vm).await, "ssh root@192.0.2.77\n");
    }
}

#[tokio::test]
async fn a_cloud_that_keeps_gpus_for_administrators_is_found_out_before_the_service_is_made() {
    let refuse_gpus = |call: String| async move {
        let refusal = "<boolean>0</boolean></value><value><string>includes a restricted attribute PCI.</string>";
        let answer = oned_with(VM, call.clone());
        if call.contains("PCI") { answer.replace("<boolean>1</boolean>", refusal) } else { answer }
    };
    let oneflow = Router::new().route("/service", get(r#"{"DOCUMENT_POOL": {}}"#));
    let rig = rig("pools.gpu.gpus = 2", Router::new().fallback(refuse_gpus), oneflow).await;
    rig.run("deploy").await.fails_with(&["pool gpu", "restricted attribute PCI", "`template`"]);
}

#[tokio::test]
async fn a_refusal_that_quotes_the_request_gives_no_password_away() {
    let refuse = |request: String| async move { (StatusCode::BAD_REQUEST, format!("Not in {request}")) };
    let oneflow = Router::new()
        .route("/service", get(r#"{"DOCUMENT_POOL": {}}"#))
        .route("/service_template", post(r#"{"DOCUMENT": {"ID": "8", "UID": "2", "NAME": "one", "TEMPLATE": {}}}"#))
        .route("/service_template/8/action", post(refuse));
    let rig = rig("inputs.ONEAPP_LDAP_BIND_PASSWORD = 'hunter\"2'", Router::new().fallback(oned), oneflow).await;
    let run = rig.run("deploy").await;
    run.fails_with(&["OneFlow refused to start the service: Not in", "\"ONEAPP_LDAP_BIND_PASSWORD\":\"(hidden)\""]);
    assert!(!run.all().contains("hunter"));
}

#[tokio::test]
async fn a_refusal_by_oned_has_more_fields_than_a_result() {
    let refusal = "<?xml version=\"1.0\"?><methodResponse><params><param><value><array><data>\
        <value><boolean>0</boolean></value><value><string>Cannot process request, zone disabled</string></value>\
        <value><i4>8192</i4></value><value><i4>-1</i4></value><value><i8>18446744073</i8></value>\
        </data></array></value></param></params></methodResponse>";
    let rig = rig("", Router::new().fallback(post(refusal)), Router::new()).await;
    rig.run("deploy").await.fails_with(&["oned refused", "zone disabled"]);
}
