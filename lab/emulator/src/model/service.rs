//! A OneFlow service: deploying, scaling, cooling down and recovering.

use std::collections::BTreeMap;

use oneburst_model::{ServiceId, VmId};
use oneburst_onegate::ServiceState::{self, *};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::oned::{Event, Oned};
use super::role::{Goal, Outcome, Role, Sign, Wait};
use crate::{NodeInfo, Refusal, RoleInfo, RoleSpec, ServiceInfo, ServiceSpec, VmAction};

type Answer = Result<(), Refusal>;

pub struct Service {
    pub(super) id: ServiceId,
    name: String,
    pub(super) straight: bool,
    ready_gate: bool,
    inputs: BTreeMap<String, String>,
    pub(super) state: ServiceState,
    pub(super) roles: Vec<Role>,
    pub(super) watched: bool,
    call: Option<ScaleCall>,
    pub log: Vec<Entry>,
}

#[derive(Clone, PartialEq)]
pub enum Entry {
    Entered(ServiceState),
    /// oned refused a VM of the role with this index.
    Refused(usize, Refusal),
}

/// OneFlow keeps this many entries of a service's log.
const LOG_LIMIT: usize = 50;

/// A scale up that is still creating VMs. Nothing of it is stored until it ends, so those VMs are no members yet.
struct ScaleCall {
    role: usize,
    cardinality: u32,
    created: Vec<NodeInfo>,
    next_step: Instant,
    answer: oneshot::Sender<Answer>,
}

impl Service {
    pub(super) fn deploy(id: ServiceId, spec: ServiceSpec, oned: &mut Oned) -> Self {
        let ServiceSpec { name, straight, ready_gate, inputs, roles } = spec;
        let roles = roles.into_iter().map(Role::new).collect();
        let state = Deploying;
        let log = Vec::new();
        let mut service =
            Self { id, name, straight, ready_gate, inputs, state, roles, watched: false, call: None, log };
        service.deploy_next_roles(oned);
        service
    }

    pub fn info(&self) -> ServiceInfo {
        let role = |role: &Role| RoleInfo {
            name: role.spec.name.clone(),
            state: role.state,
            cardinality: role.spec.cardinality,
            nodes: role.nodes.clone(),
        };
        let roles = self.roles.iter().map(role).collect();
        ServiceInfo { id: self.id, name: self.name.clone(), state: self.state, watched: self.watched, roles }
    }

    pub fn lists(&self, id: VmId) -> bool {
        self.roles.iter().flat_map(|role| &role.nodes).any(|node| node.id == id)
    }

    pub fn is_locked(&self) -> bool {
        self.call.is_some()
    }

    pub(super) fn find_role(&self, name: &str) -> Result<usize, Refusal> {
        self.roles.iter().position(|role| role.spec.name == name).ok_or_else(|| Refusal::NoRole(name.into()))
    }

    pub(super) fn all_roles_run(&self) -> bool {
        self.roles.iter().all(|role| role.state == Running)
    }

    /// Starts a scale. The receiver gets its answer once the VMs are created.
    pub fn scale(&mut self, oned: &mut Oned, role: &str, asked: i64) -> Result<oneshot::Receiver<Answer>, Refusal> {
        if self.state != Running || self.is_locked() {
            return Err(Refusal::CannotScale(if self.is_locked() { Scaling } else { self.state }));
        }
        // OneFlow stops watching before it checks anything else, and only some refusals make it start again.
        self.watched = false;
        let index = self.find_role(role)?;
        let spec = &self.roles[index].spec;
        let min = spec.min_vms.unwrap_or(0);
        let max = spec.max_vms.unwrap_or(u32::MAX);
        let current = spec.cardinality;
        let Some(cardinality) = u32::try_from(asked).ok().filter(|asked| (min..=max).contains(asked)) else {
            self.watch(oned);
            return Err(if asked < min.into() { Refusal::BelowMin(min) } else { Refusal::AboveMax(max) });
        };
        if cardinality == current {
            return Err(Refusal::SameCardinality(current));
        }
        let (answer, answered) = oneshot::channel();
        if cardinality > current {
            self.call = Some(ScaleCall { role: index, cardinality, created: Vec::new(), next_step: oned.now, answer });
            self.continue_call(oned);
        } else {
            self.roles[index].spec.cardinality = cardinality;
            self.set_state(index, Scaling);
            let oldest = self.roles[index].terminate_surplus(oned);
            self.wait_for_end(oned, index, Goal::Shrink, oldest);
            let _ = answer.send(Ok(()));
        }
        Ok(answered)
    }

    /// The service is DEPLOYING until the new role's VMs are up.
    pub fn add_role(&mut self, oned: &mut Oned, spec: RoleSpec) -> Answer {
        if self.find_role(&spec.name).is_ok() {
            return Err(Refusal::InvalidTemplate { role: spec.name, problem: "is defined twice" });
        }
        self.roles.push(Role::new(spec));
        (self.state, self.watched) = (Deploying, false);
        self.deploy_next_roles(oned);
        Ok(())
    }

    pub fn remove_role(&mut self, oned: &mut Oned, name: &str) -> Answer {
        let role = self.roles.remove(self.find_role(name)?);
        role.terminate_oldest(oned, role.nodes.len());
        self.log.retain(|entry| matches!(entry, Entry::Entered(_)));
        Ok(())
    }

    fn continue_call(&mut self, oned: &mut Oned) {
        while let Some(mut call) = self.call.take_if(|call| call.next_step <= oned.now) {
            if self.roles[call.role].nodes.len() + call.created.len() >= call.cardinality as usize {
                return self.end_call(oned, call, Ok(()));
            }
            match self.create_vm(oned, call.role) {
                Ok(node) => call.created.push(node),
                Err(refusal) => return self.end_call(oned, call, Err(refusal)),
            }
            call.next_step = oned.now + oned.settings.creation_time;
            self.call = Some(call);
        }
    }

    /// A call that fails halfway keeps the VMs that it made, and the cardinality that it was asked for.
    fn end_call(&mut self, oned: &mut Oned, call: ScaleCall, answer: Answer) {
        let new = call.created.iter().map(|node| node.id).collect();
        let role = &mut self.roles[call.role];
        role.spec.cardinality = call.cardinality;
        role.nodes.extend(call.created);
        role.goal = Goal::Grow;
        if answer.is_ok() {
            self.set_state(call.role, Scaling);
            self.wait_for(oned, call.role, Goal::Grow, new);
        } else {
            self.fail(call.role);
        }
        // The caller may have given up, which stops nothing.
        let _ = call.answer.send(answer);
    }

    fn create_vm(&mut self, oned: &mut Oned, index: usize) -> Result<NodeInfo, Refusal> {
        let role = &mut self.roles[index];
        let name = (role.spec.name_template)
            .replace("$SERVICE_ID", &self.id.to_string())
            .replace("$SERVICE_NAME", &self.name)
            .replace("$ROLE_NAME", &role.spec.name)
            .replace("$VM_NUMBER", &role.next_number.to_string());
        role.next_number += 1;
        let mut template = role.spec.clone();
        template.context = self.inputs.clone().into_iter().chain(template.context).collect();
        let created = oned.create(name.clone(), &template, Some(self.id));
        let id = created.inspect_err(|refusal| self.log.push(Entry::Refused(index, refusal.clone())))?;
        Ok(NodeInfo { id, name })
    }

    pub(super) fn log_state(&mut self) {
        let logged = self.log.iter().rfind(|entry| matches!(entry, Entry::Entered(_)));
        if logged != Some(&Entry::Entered(self.state)) {
            self.log.push(Entry::Entered(self.state));
        }
        self.log.drain(..self.log.len().saturating_sub(LOG_LIMIT));
    }

    /// Creates the VMs that a role lacks, and waits for all that it has.
    fn fill(&mut self, oned: &mut Oned, index: usize) {
        while self.roles[index].nodes.len() < self.roles[index].spec.cardinality as usize {
            match self.create_vm(oned, index) {
                Ok(node) => self.roles[index].nodes.push(node),
                Err(_) => return self.fail(index),
            }
        }
        self.wait_for(oned, index, self.roles[index].goal, self.roles[index].ids());
    }

    fn deploy_next_roles(&mut self, oned: &mut Oned) {
        for index in 0..self.roles.len() {
            let runs = |name: &String| self.find_role(name).is_ok_and(|parent| self.roles[parent].state == Running);
            let role = &self.roles[index];
            if role.state == Pending && (!self.straight || role.spec.parents.iter().all(runs)) {
                self.roles[index].state = Deploying;
                self.fill(oned, index);
                if self.roles[index].state == FailedDeploying {
                    return;
                }
            }
        }
        if self.all_roles_run() {
            self.state = Running;
            self.watch(oned);
        }
    }

    pub(super) fn wait_for(&mut self, oned: &mut Oned, index: usize, goal: Goal, vms: Vec<VmId>) {
        let sign = match goal {
            Goal::Shrink | Goal::Undeploy => Sign::Nothing,
            _ if self.ready_gate => Sign::Ready,
            _ => Sign::Running,
        };
        self.roles[index].goal = goal;
        if self.roles[index].wait.insert(Wait::new(vms, sign, oned)).is_over() {
            self.succeed(oned, index);
        }
    }

    /// Waits for VMs that are being terminated, or fails if that was refused.
    pub(super) fn wait_for_end(&mut self, oned: &mut Oned, index: usize, goal: Goal, ending: Option<Vec<VmId>>) {
        self.roles[index].goal = goal;
        match ending {
            Some(vms) => self.wait_for(oned, index, goal, vms),
            None => self.fail(index),
        }
    }

    fn succeed(&mut self, oned: &mut Oned, index: usize) {
        let role = &mut self.roles[index];
        let awaited = role.wait.take().map(|wait| wait.vms).unwrap_or_default();
        match role.goal {
            Goal::Deploy => {
                role.state = Running;
                return self.deploy_next_roles(oned);
            }
            Goal::Shrink => role.nodes.retain(|node| !awaited.contains(&node.id)),
            Goal::Undeploy => {
                role.nodes.retain(|node| !awaited.contains(&node.id));
                role.state = Done;
                return self.undeploy_next_roles(oned);
            }
            Goal::Grow => {}
        }
        role.cooldown_ends = Some(oned.now + role.spec.cooldown);
        self.set_state(index, Cooldown);
        self.end_cooldown(oned, index);
    }

    fn end_cooldown(&mut self, oned: &Oned, index: usize) {
        if self.roles[index].cooldown_ends.take_if(|end| *end <= oned.now).is_some() {
            self.set_state(index, Running);
            self.watch(oned);
        }
    }

    fn fail(&mut self, index: usize) {
        self.cancel_waits();
        let failed = match self.roles[index].goal {
            Goal::Deploy => FailedDeploying,
            Goal::Grow | Goal::Shrink => FailedScaling,
            Goal::Undeploy => FailedUndeploying,
        };
        self.set_state(index, failed);
    }

    pub(super) fn cancel_waits(&mut self) {
        for role in &mut self.roles {
            (role.wait, role.cooldown_ends) = (None, None);
        }
    }

    pub(super) fn set_state(&mut self, index: usize, state: ServiceState) {
        (self.state, self.roles[index].state) = (state, state);
    }

    /// Takes up what was under way or had failed. A failed state stays on show until that succeeds.
    pub fn recover(&mut self, oned: &mut Oned) -> Answer {
        if !matches!(self.state, Deploying | FailedDeploying | Scaling | FailedScaling | Cooldown | FailedUndeploying) {
            return Err(Refusal::CannotRecover(self.state));
        }
        self.cancel_waits();
        let unfinished: Vec<_> = self.roles.iter().map(|role| role.state).enumerate().collect();
        for (index, state) in unfinished {
            match state {
                // Only a cooldown that runs its course brings the watchdog back.
                Cooldown => self.set_state(index, Running),
                Scaling | FailedScaling if self.roles[index].goal == Goal::Shrink => {
                    let oldest = self.roles[index].terminate_surplus(oned);
                    self.wait_for_end(oned, index, Goal::Shrink, oldest);
                }
                Deploying | FailedDeploying | Scaling | FailedScaling => {
                    for id in self.roles[index].ids() {
                        let action = if oned.phase(id).is_a_failure() { VmAction::Retry } else { VmAction::Resume };
                        // OneFlow tries this on every VM, and most are in no state for it.
                        let _ = oned.act(id, action);
                    }
                    self.fill(oned, index);
                }
                FailedUndeploying => self.recover_undeploy(oned, index),
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn hear(&mut self, oned: &mut Oned, event: &Event) {
        if let Event::Entered(id, phase) = *event {
            self.watchdog_hears(oned, id, phase);
        }
        for index in 0..self.roles.len() {
            if let Some(wait) = &mut self.roles[index].wait {
                wait.hear(oned, event);
                if wait.is_over() {
                    self.succeed(oned, index);
                }
            }
        }
    }

    pub(super) fn next_deadline(&self, flow_is_up: bool) -> Option<Instant> {
        let of_role = |role: &Role| role.wait.as_ref().map(|wait| wait.deadline).or(role.cooldown_ends);
        let roles = self.roles.iter().filter(|_| flow_is_up).filter_map(of_role);
        roles.chain(self.call.as_ref().map(|call| call.next_step)).min()
    }

    pub(super) fn fire_timers(&mut self, oned: &mut Oned, flow_is_up: bool) {
        // A call is finished even so: VMs that no service lists could never be cleaned up through OneGate.
        self.continue_call(oned);
        if !flow_is_up {
            return;
        }
        for index in 0..self.roles.len() {
            self.end_cooldown(oned, index);
            let due = self.roles[index].wait.as_mut().filter(|wait| wait.deadline <= oned.now);
            match due.and_then(|wait| wait.time_out(oned)) {
                Some(Outcome::Success) => self.succeed(oned, index),
                Some(Outcome::Failure) => self.fail(index),
                None => {}
            }
        }
    }
}
