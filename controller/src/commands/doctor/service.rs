//! What OneGate shows of the service: its state, mistakes in its template, and how its workers fare.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::stream::{self, StreamExt};
use oneburst_appliance::doctor::{Check, Finding, checks};
use oneburst_appliance::{ThisVm, host};
use oneburst_cluster::LOGIN_ROLE;
use oneburst_model::cloud::Placement;
use oneburst_model::{CONTROLLER_ROLE, PoolName, VmId, VmState, count, record};
use oneburst_onegate::{Client, Context, Role, Service, ServiceState, Vm, plain_message};
use oneburst_slurm::WORKER_PORT;

use crate::config::Setup;
use crate::provider::placement;

const MAX_NAMED: usize = 5;
/// Few enough for the usual limit on open files, and for all to time out within the check's limit.
pub const PROBES_AT_ONCE: usize = 250;
pub const MAX_PROBED: usize = 3 * PROBES_AT_ONCE;

fn is_controller(role: &Role) -> bool {
    role.name.eq_ignore_ascii_case(CONTROLLER_ROLE)
}

/// The pool that a VM is in, in a service that has a controller.
pub fn pool_of(service: &Service, vm: VmId) -> Option<&str> {
    let role = service.roles.iter().find(|role| role.members.iter().any(|member| member.id == vm))?;
    (!is_controller(role) && service.roles.iter().any(is_controller)).then_some(&role.name)
}

pub fn state(service: &Service) -> Finding {
    let id = service.id;
    let state = service.state;
    let stuck = format!("the service is {state}, in which OneFlow takes no scale");
    match state {
        ServiceState::Running | ServiceState::Scaling | ServiceState::Deploying => {
            Finding::ok(format!("the service is {state}"))
        }
        ServiceState::Cooldown => Finding::warning(stuck, "set `cooldown` to 0 in every role of the service template"),
        ServiceState::FailedScaling | ServiceState::FailedDeploying => Finding::failed(
            format!("{stuck}: it had no free lease or quota for a VM, or a boot failed"),
            &format!(
                "make room, or ask the cloud's administrator for more; then run `oneflow recover {id}` as its owner"
            ),
        ),
        ServiceState::Warning => Finding::failed(
            format!("{stuck}: a VM is powered off, lost or failed to boot"),
            "the agent ends that where it can; `oneburst status` says what is left to do",
        ),
        _ => Finding::failed(stuck, &format!("see `oneflow show {id}`")),
    }
}

/// `pools` are those that Slurm is configured with, if it has been.
pub async fn examine(own: Option<(&ThisVm, &Client)>, pools: Option<BTreeSet<PoolName>>) -> [Check; 2] {
    let Some((vm, gate)) = own else {
        return ["template", "workers"].map(|name| Check::done(name, Finding::needs("OneGate")));
    };
    let has_login_nodes = Setup::in_force(&vm.context).is_ok_and(|setup| setup.config.is_login(LOGIN_ROLE));
    let is_for_logins = |role: &Role| has_login_nodes && role.name == LOGIN_ROLE;
    let mut mistakes = Finding::needs("OneGate's extended view").into();
    let workers = Check::run("workers", async {
        match gate.service_with_contexts().await {
            Err(error) => Finding::failed(error, "ask the cloud's administrator what onegate.log says").into(),
            Ok((mut service, contexts)) => {
                service.roles.retain(|role| is_for_logins(role) || is_ours(role, pools.as_ref()));
                let mut found = template_mistakes(&service, &vm.context);
                found.extend(hidden_from_the_watchdog(&service, &contexts, &vm.context));
                mistakes = Finding::ok("no mistake shows").unless(found);
                let login_nodes =
                    service.roles.iter().filter(|role| is_for_logins(role)).flat_map(|role| &role.members);
                worker_troubles(&service, &login_nodes.map(|member| member.id).collect()).await
            }
        }
    });
    let workers = workers.await;
    [Check::done("template", mistakes), workers]
}

/// False for a role that an administrator has added for something else.
fn is_ours(role: &Role, pools: Option<&BTreeSet<PoolName>>) -> bool {
    let has_reported = |vm: &Vm| vm.attribute(record::PROBLEM).is_some();
    is_controller(role)
        || pools.is_none_or(|pools| pools.is_empty() || pools.iter().any(|pool| pool.as_str() == role.name))
        || role.members.iter().filter_map(|member| member.vm.as_ref()).any(has_reported)
}

fn workers(service: &Service) -> impl Iterator<Item = &Vm> {
    let members = service.roles.iter().filter(|role| !is_controller(role)).flat_map(|role| &role.members);
    members.filter_map(|member| member.vm.as_ref()).filter(|vm| vm.state != VmState::Done)
}

fn template_mistakes(service: &Service, context: &Context) -> Vec<Finding> {
    let (controllers, pools): (Vec<_>, Vec<_>) = service.roles.iter().partition(|role| is_controller(role));
    let mut found = Vec::new();
    match controllers.iter().map(|role| role.members.len()).sum() {
        1 => {}
        vms => found.push(Finding::failed(
            format!("the service has {} in a role named `controller`", count(vms, "VM")),
            "give the service template one role of that name, with a cardinality of 1",
        )),
    }
    if pools.is_empty() {
        found.push(Finding::failed("the service has no role for workers", "add one to the service template"));
    }
    for error in pools.iter().filter_map(|role| role.name.parse::<PoolName>().err()) {
        found.push(Finding::failed(format!("the role {error}"), "rename it in the service template"));
    }
    let mut warn_if = |holds, cause, fix| found.extend(bool::then(holds, || Finding::warning(cause, fix)));
    warn_if(
        context.get("REPORT_READY").is_some_and(|value| value.eq_ignore_ascii_case("YES")),
        "REPORT_READY=YES reports a VM as ready before it is",
        "take it out of the VM template's CONTEXT",
    );
    let has_no_network = context.ipv4_nics().is_empty() && host::nics(context).is_empty();
    warn_if(has_no_network, "the context has no IPv4 address and no NIC", "set NETWORK=YES in the CONTEXT");
    warn_if(
        workers(service).any(|vm| vm.is_ready() && vm.state == VmState::Pending),
        "a VM is READY before it has booted, so a failed boot will leave the service in WARNING",
        "take READY=YES out of the role's template",
    );
    let is_unawaited = |vm: &Vm| !vm.is_ready() && matches!(vm.state, VmState::Running | VmState::Pending);
    warn_if(
        service.state == ServiceState::Running && workers(service).any(is_unawaited),
        "the service is RUNNING although a VM is not READY",
        "set `ready_status_gate` to true in the service template",
    );
    found
}

/// The templates of release 0.1 have this mistake. With no worker to look at, the controller's `own` context tells what
/// the VM template had when the cluster was deployed.
fn hidden_from_the_watchdog(service: &Service, contexts: &BTreeMap<VmId, Context>, own: &Context) -> Option<Finding> {
    let has_role_name = |context: &Context| context.get("ROLE_NAME").is_some();
    let effect = "so OneFlow's watchdog overlooks them: terminated VMs stay counted, and a poweroff gives no WARNING";
    let id = service.id;
    let refresh = "`oneburst pool refresh POOL` for each pool that has VMs";
    let fix = format!(
        "take the ROLE_NAME line out of the CONTEXT with `onetemplate update`, and with `oneflow update {id}` out of \
         any role that has one; then run {refresh}"
    );
    let hidden = workers(service).filter(|vm| contexts.get(&vm.id).is_some_and(has_role_name)).count();
    if hidden > 0 {
        return Some(Finding::failed(
            format!("ROLE_NAME is in the context of {}, {effect}", count(hidden, "worker")),
            &fix,
        ));
    }
    (workers(service).next().is_none() && has_role_name(own)).then(|| {
        let cause = format!("the cluster was deployed with ROLE_NAME in the context of its VMs, {effect}");
        Finding::warning(cause, &format!("unless you have done so, {fix}"))
    })
}

async fn worker_troubles(service: &Service, login_nodes: &BTreeSet<VmId>) -> Vec<Finding> {
    let examined =
        workers(service).enumerate().map(|(index, vm)| trouble(vm, login_nodes.contains(&vm.id), index < MAX_PROBED));
    worst_few(stream::iter(examined).buffered(PROBES_AT_ONCE).collect().await)
}

/// `outcomes` has each VM's trouble, if it has any.
pub fn worst_few(outcomes: Vec<Option<Finding>>) -> Vec<Finding> {
    let vms = outcomes.len();
    let mut troubles = Vec::from_iter(outcomes.into_iter().flatten());
    troubles.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
    let more = troubles.len().saturating_sub(MAX_NAMED);
    troubles.truncate(MAX_NAMED);
    troubles.extend((more > 0).then(|| Finding::warning(format!("and {more} more"), "")));
    Finding::ok(format!("{}, and none in trouble", count(vms, "VM"))).unless(troubles)
}

async fn trouble(vm: &Vm, is_a_login_node: bool, may_probe: bool) -> Option<Finding> {
    let id = vm.id;
    let state = vm.state;
    let look_there = "run `oneburst-worker doctor` on that VM";
    let look_at_host = format!("see `onevm show {id}`; a fault of its host is for the cloud's administrator");
    Some(match (state, vm.attribute(record::PROBLEM)) {
        (VmState::Pending, _) if placement(Some(&plain_message(vm.scheduler_message()?))) != Placement::TurnedDown => {
            return None;
        }
        (VmState::Pending, _) => Finding::failed(
            format!("VM {id} is not placed on a host: {}", plain_message(vm.scheduler_message()?)),
            "make the pool's VMs smaller, or ask the cloud's administrator for room on the hosts",
        ),
        (VmState::BootFailure, _) => Finding::failed(
            format!("VM {id} failed to boot: {}", plain_message(vm.attribute("ERROR").unwrap_or(""))),
            &look_at_host,
        ),
        (VmState::Lost | VmState::PoweredOff | VmState::Parked, _) => {
            Finding::failed(format!("VM {id} is {state}"), &look_at_host)
        }
        (VmState::Running, Some(problem)) => Finding::failed(format!("VM {id} reports: {problem}"), look_there),
        (VmState::Running, None) if is_a_login_node => return None,
        (VmState::Running, None) if vm.attribute(record::NODE_NAME).is_none() => {
            Finding::warning(format!("VM {id} runs and has not joined yet"), &format!("if that lasts, {look_there}"))
        }
        (VmState::Running, None) if may_probe => {
            let probes = vm.addresses.iter().map(|address| Box::pin(checks::connect(*address, WORKER_PORT)));
            let error = futures_util::future::select_ok(Some(probes).filter(|probes| probes.len() > 0)?).await.err()?;
            Finding::failed(
                format!("cannot reach port {WORKER_PORT} of VM {id} ({error})"),
                &format!("open the network and its security groups between the VMs, or {look_there}"),
            )
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use oneburst_model::ServiceId;
    use oneburst_onegate::Member;

    use super::*;

    fn mistakes(roles: &[(&str, VmState, &str)], context: &str) -> String {
        let role = |&(name, state, ready): &(&str, VmState, &str)| {
            let attributes = [("READY".to_owned(), ready.to_owned())].into();
            let vm = Vm {
                id: VmId(1),
                name: String::new(),
                state,
                is_in_an_operation: false,
                addresses: Vec::new(),
                attributes,
            };
            let members = vec![Member { id: vm.id, name: None, vm: Some(vm) }];
            Role { name: name.to_owned(), cardinality: 1, state: ServiceState::Running, members, unreadable: 0 }
        };
        let roles = roles.iter().map(role).collect();
        let service = Service { id: ServiceId(1), name: String::new(), state: ServiceState::Running, roles };
        let found = template_mistakes(&service, &Context::parse(context).unwrap());
        found.into_iter().map(|finding| finding.detail).collect()
    }

    #[test]
    fn each_mistake_in_a_template_is_named() {
        let controller = ("controller", VmState::Running, "YES");
        let worker = ("worker", VmState::Running, "YES");
        let sound = "ETH0_IP='10.0.0.2'";
        assert_eq!(mistakes(&[controller, worker], sound), "");
        for (roles, context, words) in [
            (&[("head", VmState::Running, "YES"), worker][..], sound, "0 VMs in a role named `controller`"),
            (&[controller], sound, "no role for workers"),
            (&[controller, ("all", VmState::Running, "YES")], sound, "the role"),
            (&[controller, worker], "ETH0_IP='10.0.0.2'\nREPORT_READY='yes'", "REPORT_READY=YES"),
            (&[controller, worker], "", "no IPv4 address"),
            (&[controller, ("worker", VmState::Pending, "YES")], sound, "READY before it has booted"),
            (&[controller, ("worker", VmState::Running, "")], sound, "although a VM is not READY"),
        ] {
            assert!(mistakes(roles, context).contains(words), "{words}");
        }
    }
}
