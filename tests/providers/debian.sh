# For the install scripts beside this file: fetches the packages of another Debian release, and installs none.
# Source it with the release's name. It changes to a temporary folder.

work=$(mktemp --directory)
trap 'rm -r "$work"' EXIT
cd "$work"
mkdir --parents lists/partial archives/partial

release=(-o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)")
mirror=$(apt-get "${release[@]}" indextargets --no-release-info --format '$(REPO_URI)' | grep -v security | sed 1q)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" > release.list
release+=(-o Dir::Etc::SourceList="$work/release.list" -o Dir::Etc::SourceParts=- -o Dir::State::Status=/dev/null)
apt-get "${release[@]}" -qq --error-on=any update

# unpack FOLDER: all the packages that have been downloaded.
unpack() {
  mkdir --parents "$1"
  find "$work" -name '*.deb' -print0 | xargs --null --max-procs 2 -I {} dpkg-deb --extract {} "$1"
}
