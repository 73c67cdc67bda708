#!/bin/sh
# Installs moeedge into this folder, with no network. PYTHON may name another interpreter.
set -eu
cd "$(dirname "$0")"
python=$(command -v "${PYTHON:-python3}") || { echo "There is no ${PYTHON:-python3}. Set PYTHON." >&2; exit 1; }

found=$("$python" -c 'import platform; print(*platform.python_version_tuple()[:2], sep=".", end=" "); print(platform.machine())')
if [ "$found" != "@PYTHON@ @MACHINE@" ]; then
  echo "These packages are for Python @PYTHON@ on @MACHINE@, and this is Python ${found% *} on ${found#* }." >&2
  echo "Set PYTHON, or ship again with: --python ${found% *} --machine ${found#* }" >&2
  exit 1
fi
case $PWD in *[\"\'\\%\$\&\|]*)
  echo "systemd cannot take the path $PWD. Move this folder to one with plain characters." >&2
  exit 1
esac

# pip runs from its own wheel, as a new JetPack has neither pip nor venv.
set -- wheels/pip-*.whl
rm -rf lib.partial
"$python" "$1/pip" install --isolated --quiet --no-index --no-deps --disable-pip-version-check \
  --root-user-action ignore --target lib.partial wheels/*.whl
rm -rf lib
mv lib.partial lib
ln -sf "$python" lib/python
echo 'if __name__ == "__main__": import moeedge.__main__' > lib/main.py
chmod +x moeedge
sed -e "s|@FOLDER@|$PWD|g" -e "s|@USER@|${SUDO_USER:-$(id -un)}|" moeedge.service.in > moeedge.service

cat <<END
Installed. To try it:
  "$PWD/moeedge" run "$PWD/model" -p "Why is the sky blue?"
To serve it on port 8000 from every boot on:
  sudo cp "$PWD/moeedge.service" /etc/systemd/system/ && sudo systemctl enable --now moeedge
END
