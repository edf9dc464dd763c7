Name: oneburst-head
Version: %{oneburst_version}
Release: %{oneburst_revision}
Summary: Bursts a site's own Slurm cluster to OpenNebula
License: Apache-2.0
Conflicts: oneburst

%description
oneburst adds VMs to a Slurm cluster when its queue is long, and ends them when they are idle.

This package is for the host of the site's slurmctld. It brings no Slurm, and starts nothing until `oneburst attach` is
run.

%post -f %{oneburst_sources}/head/debian/postinst

%preun -f %{oneburst_sources}/head/debian/prerm

%files -f %{oneburst_files}
