#!/bin/sh
# sshd.sh PROGRAMS MAILS: on a node, sets up sshd, rsyslog and a fail2ban that leaves its mails in the folder MAILS.
set -eu
programs=$1 mails=$2
mkdir -p /run/sshd /run/ssh/bin /run/ssh/dev "$mails"
cd /run/ssh

# The node gets a /dev/log and accounts of its own. None of them has a password.
for device in null zero random urandom; do
  touch "dev/$device"
  mount -n --bind "/dev/$device" "dev/$device"
done
mount -n --rbind dev /dev
printf '%s\n' 'root:*:0:0::/:/bin/false' 'sshd:*:100:65534::/run/sshd:/bin/false' >passwd
mount -n --bind passwd /etc/passwd

"$programs/usr/bin/ssh-keygen" -q -t ed25519 -N '' -f key
printf '%s\n' 'HostKey /run/ssh/key' 'PidFile none' 'UsePAM no' 'KexAlgorithms curve25519-sha256' >sshd_config
touch /var/log/auth.log
printf '%s\n' 'module(load="imuxsock")' 'auth,authpriv.* /var/log/auth.log' >rsyslog.conf

# The stock actions look up an abuse contact, and hand their mail to sendmail or to mail.
printf '#!/bin/sh\necho abuse@example.net\n' >bin/dig
printf '#!/bin/sh\necho "abuse-mailbox: abuse@example.net"\n' >bin/whois
cat >bin/deliver <<SCRIPT
#!/bin/sh
{ [ "\$1" != complain ] || printf 'Subject: %s\nTo: %s\n\n' "\$2" "\$3"; cat; } >"/run/ssh/\$1"
mv "/run/ssh/\$1" "$mails/\$1.eml"
SCRIPT
chmod +x bin/*

cp -r "$programs/etc/fail2ban" .
rm -f fail2ban/jail.d/*
cat >fail2ban/fail2ban.local <<'CONF'
[DEFAULT]
logtarget = STDOUT
socket = /run/ssh/fail2ban.sock
pidfile = /run/ssh/fail2ban.pid
dbfile = None
allowipv6 = no
CONF
cat >fail2ban/jail.local <<'CONF'
[sshd]
enabled = true
backend = polling
logpath = /var/log/auth.log
maxretry = 3
usedns = no
ignoreself = false
action = xarf-login-attack[service=sshd, port=22, sender=fail2ban@example.org, mailcmd="deliver xarf-login-attack"]
         complain[logpath=/var/log/auth.log, mailcmd="deliver complain"]
         sendmail-whois-lines[name=sshd, logpath=/var/log/auth.log, actionstart="", actionstop="",
                              mailcmd="deliver sendmail-whois-lines"]
CONF
