//! Keeps a VM that is being parked out of the cluster, until the controller wakes it.
//!
//! The VM may be suspended at any point of the wait, and for months. So it gives up all that it has of the cluster first,
//! and joins afterwards as a new VM does.

use std::time::Duration;

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use oneburst_appliance::{ThisVm, clock, munge, process};
use oneburst_model::{Time, record};
use oneburst_onegate::Value;
use tokio::time::{Instant, sleep};

use crate::membership::{self, Membership};
use crate::obstacle::Obstacle;

const ASK_EVERY: Duration = Duration::from_millis(250);
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

async fn leave_the_cluster() -> Result<(), Obstacle> {
    oneburst_services::worker::pause();
    if let Some(member) = Membership::load() {
        member.slurmd().stop().await?;
    }
    membership::forget();
    // Suspending a VM writes its memory to the host's disk.
    munge::forget_key_in_memory().await?;
    Ok(())
}

/// Returns once the VM may join again, and has the controller's time.
pub async fn stand_by(vm: &ThisVm) -> Result<(), Obstacle> {
    leave_the_cluster().await?;
    let gate = vm.gate.with_patience(ANSWER_LIMIT, 0);
    loop {
        process::report_alive("standing by, to be parked");
        let asked_at = Instant::now();
        let own = gate.vm(gate.vm_id()).await?;
        if own.attribute(record::PARKED).is_none() {
            let time = own.attribute(record::TIME).and_then(|millis| millis.parse().ok()).map(Time);
            return time.map_or(Ok(()), |time| set_clock(time, asked_at.elapsed()));
        }
        // A controller that starts again has forgotten it.
        if own.attribute(record::STANDING_BY).is_none() {
            gate.publish(gate.vm_id(), &[(record::STANDING_BY, Value::sentence("YES"))]).await?;
        }
        sleep(ASK_EVERY).await;
    }
}

/// A guest's clock stands still while it is suspended. Munge would refuse it, and NTP takes minutes to notice.
fn set_clock(controllers: Time, round_trip: Duration) -> Result<(), Obstacle> {
    let error = Duration::from_millis(clock::wall().0.abs_diff(controllers.0));
    if error > round_trip + CLOCK_TOLERANCE {
        let time = TimeSpec::from_duration(Duration::from_millis(controllers.0));
        clock_settime(ClockId::CLOCK_REALTIME, time).map_err(Obstacle::ClockStopped)?;
        tracing::info!("woken; the clock was off by {} s, and has been set", error.as_secs());
    }
    Ok(())
}
