Name: oneburst
Version: %{oneburst_version}
Release: %{oneburst_revision}
Summary: Elastic Slurm on OpenNebula, for a VM's image
License: Apache-2.0

%description
oneburst turns VMs into a Slurm cluster that grows and shrinks with its queue.

This package is for the image of the VMs, which also needs Munge and a build of Slurm. A site's head node takes
oneburst-head instead.

%post
# A first install starts nothing: the machine may be on its way to becoming an image.
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
    systemctl --quiet enable oneburst.service
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart oneburst-controller.service oneburst-worker.service || :
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl --quiet disable oneburst.service
    systemctl stop oneburst.service oneburst-controller.service oneburst-worker.service
fi

%files -f %{oneburst_files}
