//! Checks that a caller is the VM that it says it is, and that this VM belongs to the cluster.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use axum::http::{HeaderMap, StatusCode, header};
use oneburst_model::{CONTROLLER_ROLE, VmId};
use oneburst_onegate::Client;
use oneburst_protocol::VM_HEADER;
use tokio::time::timeout;

use super::Shared;

/// Limit on the tokens that are being tried at OneGate at once.
pub(super) const MAX_ONEGATE_CHECKS: usize = 8;
const ONEGATE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a VM with a good join token waits for the loop to list it, as it may not have turned since the request.
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);

/// The token that VMs have in their contexts.
pub enum Credentials {
    /// The direct provider gives each VM a keyed hash of its number.
    JoinTokens,
    /// OpenNebula gives each VM a token for OneGate, which only OneGate can check. It is the one thing in a service
    /// that the other VMs can neither read nor write.
    OneGate(Client),
}

pub(super) type Refusal = (StatusCode, String);

pub(super) async fn authenticate(shared: &Shared, headers: &HeaderMap) -> Result<VmId, Refusal> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let vm = text(VM_HEADER).and_then(|id| id.parse().ok());
    let token = text(header::AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
    let (vm, token) = vm.zip(token).ok_or_else(|| refuse("the request does not have a VM's id and token"))?;
    match &shared.credentials {
        Credentials::JoinTokens => check_join_token(shared, vm, token).await?,
        Credentials::OneGate(gate) => check_onegate_token(shared, gate, vm, token).await?,
    }
    Ok(vm)
}

async fn check_join_token(shared: &Shared, vm: VmId, token: &str) -> Result<(), Refusal> {
    if !shared.authority.is_join_token(vm, token) {
        return Err(refuse("the join token is not this VM's"));
    }
    match timeout(LISTING_TIMEOUT, shared.wait_until(|table| table.is_member(vm))).await {
        Ok(()) => Ok(()),
        Err(_) if shared.table().service().is_none() => Err(not_ready()),
        Err(_) => Err(refuse("the controller does not list this VM, so its join token is void")),
    }
}

/// Reads the service with the caller's token, which also shows its role. OneGate is asked once for each VM, so that
/// reconnecting costs the cloud nothing and works while it is down.
async fn check_onegate_token(shared: &Shared, gate: &Client, vm: VmId, token: &str) -> Result<(), Refusal> {
    let token_digest = hex::encode(digest(&SHA256, token.as_bytes()));
    if shared.table().knows_token(vm, &token_digest) {
        return Ok(());
    }
    let own_service = shared.table().service().ok_or_else(not_ready)?;
    let _permit = shared.onegate_checks.acquire().await;
    let caller = gate.as_vm(vm, token).map_err(|_| refuse("the token is not one of OneGate's"))?;
    let service = caller.with_patience(ONEGATE_TIMEOUT, 0).service().await.map_err(|error| {
        let status = if error.is_refused() { StatusCode::UNAUTHORIZED } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, format!("the controller cannot confirm this VM's token: {error}"))
    })?;
    let role = service.roles.iter().find(|role| role.members.iter().any(|member| member.id == vm));
    let role = role
        .filter(|role| service.id == own_service && !role.name.eq_ignore_ascii_case(CONTROLLER_ROLE))
        .ok_or_else(|| refuse("this VM is in no role for workers of the controller's service"))?;
    let pool = role.name.parse().map_err(|error| refuse(&format!("this VM cannot be a worker: its role {error}")))?;
    shared.change(|table, now| table.admit(vm, pool, token_digest, now));
    Ok(())
}

fn refuse(cause: &str) -> Refusal {
    (StatusCode::UNAUTHORIZED, cause.to_owned())
}

fn not_ready() -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, "the controller has not read the cloud yet".to_owned())
}
