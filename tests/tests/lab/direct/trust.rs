//! What root on a worker can do with that VM's context, and what anyone can do who reaches the controller's listener.

use oneburst_tests::{Lab, wait_for_words};

use super::one_cloud;

const CHECK: &str = "GET /v1/check";

struct Context {
    text: String,
    vm: String,
    token: String,
}

impl Context {
    fn of(lab: &Lab, node: &str) -> Self {
        let variable = |name| lab.on(node, &format!(". $ONEBURST_CONTEXT_DIR/context.sh; echo ${name}"));
        Self {
            text: lab.on(node, "cat $ONEBURST_CONTEXT_DIR/*"),
            vm: variable("CHANNEL_VM"),
            token: variable("CHANNEL_TOKEN"),
        }
    }
}

/// Sends one request to the controller's listener, from a worker.
fn call(lab: &Lab, from: &str, (vm, token): (&str, &str), request: &str) -> String {
    let head = format!("{request} HTTP/1.1\r\nHost: c\r\nX-Oneburst-Vm: {vm}\r\nAuthorization: Bearer {token}\r\n\r\n");
    let send =
        "printf %s \"$0\" | timeout 20 openssl s_client -quiet -connect slurm-one-controller:6815 2>/dev/null; true";
    lab.run(&["exec", from, "--", "sh", "-c", send, &head])
}

fn status(answer: &str) -> &str {
    answer.split(' ').nth(1).unwrap_or(answer)
}

#[test]
fn a_workers_context_opens_neither_oned_nor_another_vm_nor_the_configuration_and_dies_with_it() {
    let lab = Lab::up(&(one_cloud(2) + "min = 2\n"));
    let [own, other] = &lab.wait_for_idle(2)[..] else { unreachable!() };
    let (context, others) = (Context::of(&lab, own), Context::of(&lab, other));
    assert!(
        !context.text.contains("ONED_") && !context.text.contains("ONEGATE") && !context.text.contains("CLUSTER_FILE")
    );
    assert_eq!(lab.on(own, "ls $ONEBURST_CONTEXT_DIR"), "context.sh");

    // The lab's own oned, with the one secret that the context has.
    let body = format!(
        "<?xml version='1.0'?><methodCall><methodName>one.system.version</methodName><params><param><value><string>user:{}</string></value></param></params></methodCall>",
        context.token
    );
    let post = format!("POST /RPC2 HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let answer = lab.run(&[
        "exec",
        own,
        "--",
        "bash",
        "-c",
        "exec 3<>/dev/tcp/10.77.0.1/2633; printf %s \"$0\" >&3; cat <&3",
        &post,
    ]);
    assert!(answer.contains("be authenticated"), "{answer}");

    let itself = (&*context.vm, &*context.token);
    let send = |credential, request: &str| call(&lab, other, credential, request);
    assert_eq!(status(&send(itself, CHECK)), "204");
    assert_eq!(status(&send((&others.vm, &context.token), CHECK)), "401");
    // There is no route that reads or writes a VM's attributes, or acts on the cloud.
    for request in ["GET /vms/0", "GET /service", "PUT /vm", "PUT /service/role/worker", "POST /vms/0/action"] {
        assert_eq!(status(&send(itself, request)), "404", "{request}");
    }
    let oversized = "x".repeat(40_000);
    assert!(!send((&context.vm, &oversized), CHECK).contains("join token"), "its headers were read");

    lab.act("kill", own);
    wait_for_words("its join token is void", || send(itself, CHECK));
}

#[test]
fn a_flood_of_the_listener_is_refused_and_the_cluster_scales_meanwhile() {
    let lab = Lab::up(&one_cloud(1));
    // A caller that is let in waits for its handshake, and one that is refused is hung up on.
    let call = "exec 3<>/dev/tcp/127.0.0.1/6815; read -t 0.2 <&3; [ $? -gt 128 ] && echo waits || echo refused";
    lab.user(&format!("cat >flood <<'END'\nuntil [ -e enough ]; do {call}; sleep 0.01; done\nEND"));
    lab.user("for caller in 1 2 3; do setsid -f bash flood >>answers 2>/dev/null; done");
    wait_for_words("refused\nwaits", || lab.user("sort -u answers"));
    lab.user("srun true; touch enough");
}

#[test]
fn clients_that_say_nothing_keep_no_worker_from_joining() {
    let lab = Lab::up(&(one_cloud(2) + "min = 1\n"));
    let node = lab.wait_for_idle(1).remove(0);
    let hold =
        "while :; do (for n in $(seq 300); do exec {fd}<>/dev/tcp/slurm-one-controller/6815; done; sleep 2); done";
    lab.on(&node, &format!("setsid bash -c '{hold}' >/dev/null 2>&1 &"));
    assert_eq!(lab.user("srun -N2 hostname 2>/dev/null | wc -l"), "2");
}

#[test]
fn a_node_that_claims_another_vm_is_not_believed() {
    let lab = Lab::up(&(one_cloud(1) + "min = 1\n"));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    let tag = lab.root(&format!("scontrol show node {node} | sed -n 's/^ *Extra=//p'"));
    lab.root(&format!(
        "scontrol create nodename=impostor state=cloud; scontrol update nodename=impostor extra='{tag}'"
    ));
    wait_for_words("the node impostor claims a VM that is not its own", || lab.problems());
    lab.root("scontrol update nodename=impostor state=down reason=gone");
    lab.let_the_controller_look(3);
    job.completes(1);
    assert_eq!(lab.workers_ever().len(), 1);
}

#[test]
fn a_setuid_program_that_a_worker_leaves_in_home_gives_nothing_on_the_controller() {
    let lab = Lab::up(&(one_cloud(1) + "min = 1\n"));
    lab.on(lab.wait_for_idle(1).remove(0), "install -m 4755 /usr/bin/id /home/researcher/id");
    assert_eq!(lab.user("./id -u"), "1000");
}
