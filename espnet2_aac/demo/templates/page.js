// Gradio runs this once, with `element` around the result. The player's time chooses the window that is shown.
function follow() {
    const result = element.querySelector(".result");
    const seconds = Number(result.dataset.seconds);
    const time = Math.min(result.querySelector("audio").currentTime, seconds - 0.001);
    result.querySelector(".playhead").style.left = `${100 * time / seconds}%`;
    for (const part of result.querySelectorAll("[data-start]")) {
        const isNow = Number(part.dataset.start) <= time && time < Number(part.dataset.end);
        if (part.tagName !== "BUTTON") {
            part.hidden = !isNow;
        } else if (part.getAttribute("aria-current") !== String(isNow)) {
            part.setAttribute("aria-current", isNow);
            const list = part.parentElement, top = part.offsetTop - list.scrollTop;
            if (isNow && (top < 0 || top + part.offsetHeight > list.clientHeight)) list.scrollTop = part.offsetTop;
        }
    }
}

element.addEventListener("timeupdate", follow, true);  // a player's events do not bubble
element.addEventListener("click", event => {
    const row = event.target.closest(".timeline button"), picture = event.target.closest(".picture");
    if (!row && !picture) return;
    const box = picture?.getBoundingClientRect();
    element.querySelector("audio").currentTime = row
        ? Number(row.dataset.start) + 0.01  // a player may land just before the time that it is given
        : element.querySelector(".result").dataset.seconds * (event.clientX - box.left) / box.width;
    follow();
});
