# For ./build, which has laid the files out in the top folder.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _buildhost reproducible
%global _binary_payload w9.gzdio
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: cleat
Version: %{cleat_version}
Release: 1
Summary: Kubernetes node agent that takes the kubelet's place
License: Unspecified
AutoReqProv: no
Requires: bash, util-linux
Recommends: iptables
Suggests: containerd, runc, containernetworking-plugins, busybox, slirp4netns

%description
Installing it changes nothing. "cleat-swap in" has kubelet.service run it,
and "cleat-swap back" undoes that.

%install
cp -a "%{_topdir}/root/usr" "%{buildroot}"

%preun -f %{_topdir}/prerm

%files
%defattr(-,root,root)
/usr/bin/*
/usr/share/cleat
%doc /usr/share/doc/cleat
/usr/share/bash-completion/completions/cleat
/usr/share/zsh/site-functions/_cleat
/usr/share/fish/vendor_completions.d/cleat.fish
