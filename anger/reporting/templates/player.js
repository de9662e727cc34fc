// Plays a time range of a call, from the page itself or from the audio directory.

const POLL_MILLISECONDS = 20; // `timeupdate` fires too rarely to stop at the end of a turn

class Player {
  constructor(page, audio, onProgress, onError) {
    Object.assign(this, { page, audio, onProgress, onError });
    audio.onerror = () => {
      if (this.remainingUrls.length) return this.loadNextUrl();
      this.call = undefined;
      const directory = page.audioDirectoryName;
      onError(
        this.objectUrl
          ? "This browser cannot play Opus audio in WebM."
          : `The audio is missing. Copy the directory ${directory} next to this page.`,
      );
    };
    audio.onloadedmetadata = () => this.isRequested && this.startPlayback();
    audio.onplay = () => {
      clearInterval(this.timer);
      this.timer = setInterval(() => this.checkPosition(), POLL_MILLISECONDS);
    };
  }

  get isPlaying() {
    return !this.audio.paused && !this.audio.error;
  }

  playRange(call, start, end) {
    Object.assign(this, { start: Math.max(start, 0), end: Math.min(end, call.seconds) });
    this.isRequested = true;
    if (call === this.call) return this.audio.readyState && this.startPlayback();
    this.call = call;
    this.remainingUrls = this.listUrls(call);
    this.loadNextUrl();
  }

  stopPlayback() {
    this.isRequested = false;
    this.audio.pause();
  }

  listUrls(call) {
    URL.revokeObjectURL(this.objectUrl);
    this.objectUrl = undefined;
    const embedded = document.getElementById(`audio-${call.key}`);
    if (!embedded) {
      return this.page.audioDirectories.map((url) => `${url}/${call.key}${this.page.audioSuffix}`);
    }
    const blob = new Blob([decodeBase64(embedded.textContent)], { type: "audio/webm" });
    this.objectUrl = URL.createObjectURL(blob);
    return [this.objectUrl];
  }

  loadNextUrl() {
    this.audio.src = this.remainingUrls.shift();
    this.audio.load();
  }

  startPlayback() {
    this.audio.currentTime = this.start;
    // The promise is also rejected when another range replaces this one; `onerror` has the rest.
    this.audio.play().catch(() => {});
  }

  checkPosition() {
    if (this.audio.currentTime >= this.end) this.audio.pause();
    if (!this.isPlaying) clearInterval(this.timer);
    this.onProgress();
  }
}

function decodeBase64(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}
