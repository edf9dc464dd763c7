//! When a job that a site's own nodes could run gets VMs: only if those cannot start it, and after `burst_after`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use oneburst_model::{Moment, Time, roughly};
use oneburst_slurm::{Job, JobId, Request};

use super::Wait;
use super::route::{Among, Router};
use super::stalled_jobs::start_timeout;
use crate::memory::Memory;
use crate::view::View;

pub(super) struct Bursting<'a> {
    view: &'a View<'a>,
    router: &'a Router<'a>,
    /// Jobs that ask for the same share an address.
    site_could_run: HashMap<*const Request, bool>,
    earlier: BTreeMap<(JobId, u32), Moment>,
}

/// How a job may be packed now.
pub(super) struct Terms {
    pub among: Among,
    pub site_could_run: bool,
    /// The pools that give it no new VM yet.
    pub closed: Vec<usize>,
    /// The first of those to open, and how long that takes.
    next: Option<(usize, Duration)>,
}

impl Terms {
    /// What a job that has found no nodes waits for, if a pool is still closed to it.
    pub fn wait(&self) -> Option<Wait> {
        self.next.map(|(pool, left)| Wait::BurstAfter { pool, left: roughly(left).into() })
    }
}

impl<'a> Bursting<'a> {
    pub fn new(view: &'a View<'a>, router: &'a Router<'a>, memory: &mut Memory) -> Self {
        Self { view, router, site_could_run: HashMap::new(), earlier: std::mem::take(&mut memory.fits_the_site) }
    }

    pub fn site_could_run(&mut self, job: &'a Job) -> bool {
        let (router, request) = (self.router, &job.request);
        self.view.site.is_open_to(request)
            && *self.site_could_run.entry(Arc::as_ptr(request)).or_insert_with(|| router.site_could_run(request))
    }

    /// `jobs` is one job, or the components of a heterogeneous one.
    pub fn terms(&mut self, jobs: &[&'a Job], memory: &mut Memory) -> Terms {
        let (view, job) = (self.view, jobs[0]);
        if !jobs.iter().any(|job| view.site.is_open_to(&job.request)) {
            return Terms { among: Among::Vms, site_could_run: false, closed: Vec::new(), next: None };
        }
        let site_could_run = jobs.iter().all(|job| self.site_could_run(job));
        let waited = view.wall.since(Time::from_secs(job.eligible.unwrap_or(job.submitted)));
        let left = |pool: usize| Some((pool, view.pools[pool].settings.burst_after.checked_sub(waited)?));
        let pools = jobs.iter().flat_map(|job| self.router.pools_of(&job.request)).filter(|_| site_could_run);
        let closed: Vec<_> = pools.filter_map(left).filter(|(_, left)| !left.is_zero()).collect();

        // Slurm keeps free nodes for a job ahead, or for a reason that the packer does not know.
        let passed_over = self.earlier.get(&key(job)).filter(|since| view.now.since(**since) >= start_timeout(view));
        memory.fits_the_site.extend(passed_over.map(|since| (key(job), *since)));
        Terms {
            among: if passed_over.is_some() { Among::Vms } else { Among::Both },
            site_could_run,
            next: closed.iter().copied().min_by_key(|(_, left)| *left),
            closed: closed.into_iter().map(|(pool, _)| pool).collect(),
        }
    }

    /// To be called for a job that has been packed onto the site's nodes alone.
    pub fn note_fit(&self, job: &Job, memory: &mut Memory) {
        memory.fits_the_site.insert(key(job), self.earlier.get(&key(job)).copied().unwrap_or(self.view.now));
    }
}

fn key(job: &Job) -> (JobId, u32) {
    (job.id, job.array.map_or(0, |tasks| tasks.first))
}
