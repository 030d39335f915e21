# packaging/build.sh fills this in, and defines `staged` as the folder that becomes /usr.

# Enterprise Linux 8 reads this compression. The files are packed as they are.
%define _binary_payload w6.gzdio
%define _build_id_links none
%define __os_install_post %{nil}

Name: ckpt
Version: @VERSION@
Release: 1
Summary: MPI launcher that checkpoints and restarts unmodified programs
# All but the first are those of CRIU and its libraries: see /usr/lib/ckpt/criu/SOURCES.
License: (MIT) AND GPL-2.0-only AND LGPL-2.1-or-later AND LGPL-3.0-or-later AND BSD-3-Clause
# CRIU's libraries are private, so the package neither offers nor needs them.
AutoReqProv: no
Requires: glibc >= @GLIBC@
Recommends: openssh-clients

%description
ckpt launches an MPICH or Open MPI job across hosts, checkpoints it while it
runs, and restarts it later on the same hosts or others, without root.
It carries its own CRIU, and "ckpt doctor" proves that it works.

%install
mkdir -p %{buildroot}
cp -a %{staged} %{buildroot}/usr
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%files
%defattr(-,root,root,-)
/usr/bin/*
/usr/include/*
/usr/lib/ckpt
/usr/share/bash-completion/completions/ckpt
/usr/share/doc/ckpt
/usr/share/fish/vendor_completions.d/ckpt.fish
/usr/share/man/man1/*
/usr/share/zsh/site-functions/_ckpt
